"""The JSON header of our safetensors files, which says what they are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors

WEIGHTS_NAME = "weights.safetensors"
FORMAT_VERSION = 2
READABLE_VERSIONS = range(1, FORMAT_VERSION + 1)


def weights_file(path: Path) -> Path:
    """Of a run folder, or the file itself."""
    return path / WEIGHTS_NAME if path.is_dir() else path


@contextmanager
def opened(path: Path, kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file and its header, refusing other files and newer versions. No tensor is read or checked."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such {kind} file")
    try:
        file = safetensors.safe_open(path, "pt")
        header = json.loads((file.metadata() or {})["fusedet"])
        found, version = header["kind"], header["format_version"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        hint = "; `fusedet convert` imports the tri-modal authors' checkpoints" if path.suffix == ".pth" else ""
        raise ValueError(f"{path} is damaged, or is not a fusedet {kind} file ({error}){hint}") from error
    with file:
        if version not in READABLE_VERSIONS:
            raise ValueError(
                f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade it"
            )
        if found != kind:
            raise ValueError(f"{path} is a {found} file, not a {kind} file")
        yield file, header
