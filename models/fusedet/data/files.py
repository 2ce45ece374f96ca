"""Listing folders and reading small text files."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

IMAGE_EXTENSIONS = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".gif",
        ".jp2",
        ".pgm",
        ".ppm",
    }
)
_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "icon\r"})


def entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """What a folder holds, less hidden files and the litter of other systems."""
    with os.scandir(folder) as scan:
        yield from (entry for entry in scan if entry.name[0] != "." and entry.name.lower() not in _LITTER)


def split_name(name: str) -> tuple[str, str]:
    """A file name's stem and lower-case extension. macOS stores accents decomposed, so stems are composed."""
    stem, dot, extension = name.rpartition(".")
    return (unicodedata.normalize("NFC", stem), dot + extension.lower()) if dot else (name, "")


def stems_in(folder: Path, extensions: frozenset[str]) -> Iterator[str]:
    names = (split_name(entry.name) for entry in entries(folder))
    return (stem for stem, extension in names if extension in extensions)


def holds(folder: Path, extensions: frozenset[str], ending: str = "") -> bool:
    """Whether a folder has a file of one of these types whose stem ends so."""
    return any(stem.lower().endswith(ending.lower()) for stem in stems_in(folder, extensions))


def natural_key(stem: str) -> list[str | int]:
    """Orders frame 2 before frame 10."""
    return [int(part) if position % 2 else part for position, part in enumerate(re.split(r"(\d+)", stem))]


def read_bytes(path: str | Path, limit: int | None = None) -> bytes:
    file = Path(path)
    if limit is not None and file.stat().st_size > limit:
        raise ValueError(f"{path}: the file is past the limit of {limit // 2**20} MiB")
    return file.read_bytes()


def read_text(path: str | Path, limit: int | None = None) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None


def read_lines(path: str | Path, limit: int | None = None) -> list[tuple[int, str]]:
    """The lines that aren't blank, stripped, with their numbers."""
    numbered = enumerate(read_text(path, limit).replace("\r\r\n", "\n").splitlines(), start=1)
    return [(number, line.strip()) for number, line in numbered if line.strip()]
