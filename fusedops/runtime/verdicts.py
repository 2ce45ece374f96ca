"""What the checks found of each op's kernels, remembered for the process and on disk."""

import functools
import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops.runtime import configs, hardware

LIBRARY = Path(__file__).parents[1]


class Use(NamedTuple):
    """The calls that one verdict covers, which run much the same compiled code."""

    op: str
    device: torch.device
    dtype: torch.dtype
    variant: str | int
    """The layout, or attention's head width."""
    tf32: bool

    @classmethod
    def now(cls, op: str, device: torch.device, dtype: torch.dtype, variant: str | int) -> "Use":
        tf32 = dtype is torch.float32 and getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32"
        return cls(op, device, dtype, variant, tf32)

    def __str__(self) -> str:
        variant = f"width {self.variant}" if isinstance(self.variant, int) else self.variant
        return f"{self.op} ({str(self.dtype).removeprefix('torch.')}, {variant}{', TF32' if self.tf32 else ''})"


# The fault of each use that has a verdict; None if it has none.
known: dict[Use, str | None] = {}


def recall(use: Use) -> bool:
    """Whether `known` has the verdict, once the disk has been asked. A file that can't be read holds none."""
    if use not in known:
        with suppress(OSError, RuntimeError, ValueError, TypeError, KeyError):  # RuntimeError: no home directory.
            stored = json.loads(_path(use).read_bytes())
            if stored["subject"] == _subject(use) and isinstance(stored["fault"], str | None):
                known[use] = stored["fault"]
    return use in known


def remember(use: Use, fault: str | None, lasting: bool = True) -> None:
    """Each verdict is a file of its own, replaced in one step, so processes can't undo each other's."""
    known[use] = fault
    if not lasting:
        return
    with suppress(OSError, RuntimeError):  # Without a cache, each process checks for itself.
        path = _path(use)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps({"subject": _subject(use), "fault": fault}, indent=1))
            draft.replace(path)


def folder() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedops")


def _path(use: Use) -> Path:
    return folder() / "verdicts" / f"{use.op}-{_digest(json.dumps(_subject(use)).encode())}.json"


def _subject(use: Use) -> dict[str, str | None]:
    """All that decides which machine code runs, and on what."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    on_gpu, architecture = use.device.type == "cuda", hardware.architecture(use.device)
    return {
        "use": str(use),
        "card": f"{torch.cuda.get_device_name(use.device)}, {architecture}" if on_gpu else architecture,
        "source": source_digest(),
        "tuning": _digest(json.dumps(configs.tuning(architecture).configs, sort_keys=True).encode()),
        "torch": str(torch.__version__),
        "triton": hardware.triton_version(),
        "compiler options": str(sorted(get_cache_invalidating_env_vars().items())),
        "ptxas": os.environ.get("TRITON_PTXAS_PATH"),
        "interpreted": str(hardware.is_interpreting()),
    }


@functools.cache
def source_digest() -> str:
    """Identifies the library's version, code and default configs, in a wheel as in an edited checkout."""
    return _digest(b"".join(file.read_bytes() for file in [*sorted(LIBRARY.rglob("*.py")), configs.DEFAULTS_PATH]))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
