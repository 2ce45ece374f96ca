"""Writing results without harming what is there, and so that a crash or a full disk leaves nothing half done."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def write_atomically(path: Path, content: bytes, durably: bool = True) -> None:
    """Replace `path` with `content` in one step, or leave it as it was. `durably` also waits for the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other commands off `path`, or raise Timeout. The system frees the lock of one that is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.resolve().with_name(f".{path.name}.lock"), timeout=0, is_singleton=True)
    with lock:
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):  # Windows removes it only once it is free
                    Path(lock.lock_file).unlink()


@contextmanager
def chosen_or_unused(chosen: Path | None, default: Path) -> Iterator[Path]:
    """`chosen`, else `default`, else the first of `name-2`, `name-3`, ... that no command has written or is writing."""
    if chosen is not None:
        yield chosen
        return
    for number in itertools.count(1):
        path = default.with_stem(f"{default.stem}-{number}") if number > 1 else default
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(path))
            except Timeout:
                continue
            if not path.exists():
                yield path
                return


def check_unused(path: Path, overwrite: bool) -> None:
    taken = any(path.iterdir()) if path.is_dir() else path.exists()
    if taken and not overwrite:
        raise FileExistsError(f"{path} already exists; choose another --out, or give --overwrite")


@contextmanager
def claim(paths: Sequence[Path], overwrite: bool) -> Iterator[None]:
    """Around the work that writes these: make their folders, and refuse to write over anything unasked."""
    with ExitStack() as stack:
        for path in paths:
            try:
                stack.enter_context(_locked(path))
            except Timeout:
                raise FileExistsError(f"another command is writing {path}; choose another --out") from None
            check_unused(path, overwrite)
        yield


@contextmanager
def claimed_file(chosen: Path | None, default: Path, endings: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """The one file that a command writes. `chosen` is its folder, unless it has one of `endings`."""
    if chosen is not None and (chosen.is_dir() or chosen.suffix.lower() not in endings):
        chosen = chosen / default.name
    with chosen_or_unused(chosen, default) as path, claim([path], overwrite):
        yield path


def run_folder(run: Path) -> Path:
    """The folder of a run that was named by its folder or by its weights file."""
    return run if run.is_dir() else run.parent
