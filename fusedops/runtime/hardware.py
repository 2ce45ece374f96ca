"""What the installed Triton and the device at hand can do."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

OLDEST_TRITON = (3, 6)

# Set while kernels are compiled for a card that isn't there.
assumed_architecture: str | None = None

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, and Triton with it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def triton_version() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return triton.__version__


@functools.cache
def is_interpreting() -> bool:
    """Whether Triton was imported under TRITON_INTERPRET=1; setting it later has no effect on its own library."""
    import triton

    return not isinstance(triton.language.sum, triton.JITFunction)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def architecture(device: torch.device) -> str:
    """The name that tuning tables use for a device, such as sm_90 or gfx942."""
    return assumed_architecture or _architecture(device)


@functools.cache
def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


@constant_while_compiling
def predates_ampere(device: torch.device) -> bool:
    name = architecture(device)
    return name.startswith("sm_") and int(name[3:]) < 80


@constant_while_compiling
def why_kernels_cannot_run(device: torch.device) -> str | None:
    return _why_kernels_cannot_run(device.type)


@functools.cache
def _why_kernels_cannot_run(device_type: str) -> str | None:
    version = triton_version()
    if version is None:
        return "Triton is not installed"
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_TRITON:
        return f"the kernels need Triton {'.'.join(map(str, OLDEST_TRITON))} or later, found {version}"
    if device_type == "meta" or (device_type in ("cpu", "cuda") and is_interpreting()):
        return None
    if device_type != "cuda":
        return f"the tensors are on {device_type}; the kernels need a GPU, or TRITON_INTERPRET=1 when Python starts"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launchers; install gcc or set CC"
    folders = (sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY"))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        return "Triton needs Python.h for its launchers; install Python's headers, such as python3-dev"
    return None


@constant_while_compiling
def why_kernels_do_not_suit(device: torch.device) -> str | None:
    """Why `auto` should pass over the kernels on this GPU, even if they could run."""
    if reason := _why_kernels_cannot_run(device.type):
        return reason
    if is_interpreting():
        return "TRITON_INTERPRET is set, and the interpreter is slow"
    name = architecture(device)
    if predates_ampere(device):
        return f"Triton uses no tensor cores on {name}; the kernels need sm_80 or later"
    if name.startswith("gfx") and name != "gfx942":
        return f"of AMD's GPUs the kernels are built for gfx942 only, found {name}"
    return None
