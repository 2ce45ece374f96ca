"""Writing results without harming what is there, and so that a crash or a full disk leaves nothing half done."""

import itertools
import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content` in one step, or leave it as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def unused(path: Path) -> Path:
    """`path`, or if that is taken the first free one of `name-2`, `name-3`, ..."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not candidate.exists())


def check_unused(path: Path, overwrite: bool) -> None:
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise FileExistsError(f"{path} already exists; choose another --out, or give --overwrite")


def claim(paths: Iterable[Path], overwrite: bool) -> None:
    """Before any work is done: refuse to write over these unasked, and make their folders."""
    for path in paths:
        check_unused(path, overwrite)
        path.parent.mkdir(parents=True, exist_ok=True)


def run_folder(run: Path) -> Path:
    """The folder of a run that was named by its folder or by its weights file."""
    return run if run.is_dir() else run.parent
