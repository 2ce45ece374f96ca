"""Which backend the user asked for, and whether a call therefore runs the kernels."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops.runtime import configs, first_use, hardware

BACKENDS = ("auto", "triton", "torch")
WIDEST_FLOAT32_HEAD = 32  # Wider ones leave the attention kernels no registers for tiles of a useful size.
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Addresses are 64-bit, but indices within a sample, rounded up to whole tiles, are 32-bit.
MAX_SAMPLE_ELEMENTS = 2**30


class _Scope(threading.local):
    """A thread's innermost `use_backend`. torch.compile can guard on this, but not on a ContextVar."""

    def __init__(self) -> None:
        self.backend: str | None = None


_process_backend = os.environ.get("FUSEDOPS_BACKEND") or "auto"
_scope = _Scope()
_open_scopes: dict[object, str] = {}
_explained: set[str] = set()


def _checked(backend: str, source: str = "backend") -> str:
    if backend not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, got {backend!r}")
    return backend


def set_backend(backend: str) -> None:
    """Choose "auto", "triton" or "torch" for the whole process."""
    global _process_backend
    _process_backend = _checked(backend)


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Choose "auto", "triton" or "torch" for this thread, until the block ends."""
    outer, _scope.backend = _scope.backend, _checked(backend)
    _open_scopes[token := object()] = backend
    try:
        yield
    finally:
        _scope.backend = outer
        del _open_scopes[token]


def get_backend() -> str:
    """The backend in force: the innermost scope's, else the process's."""
    if _scope.backend is not None:
        return _scope.backend
    # Checkpointing recomputes on autograd's own GPU threads, which must see the scope around `backward()`.
    if not torch.compiler.is_compiling() and _open_scopes and torch._C._current_graph_task_id() != -1:
        return list(_open_scopes.values())[-1]
    return _checked(_process_backend, "FUSEDOPS_BACKEND")


def is_exporting() -> bool:
    """Whether this call is being recorded into a graph that will run without fusedops."""
    return torch.jit.is_tracing() or _is_torch_export() or (torch.compiler.is_compiling() and _is_onnx_export())


@hardware.constant_while_compiling
def _is_torch_export() -> bool:
    # The flag itself, since some versions of torch.compile answer True to `torch.compiler.is_exporting()`.
    return getattr(torch.compiler, "_is_exporting_flag", False)


@hardware.constant_while_compiling
def _is_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


@hardware.constant_while_compiling
def _explain_once(message: str) -> None:
    if message not in _explained:
        _explained.add(message)
        logging.getLogger("fusedops").warning("fusedops takes its PyTorch form: %s", message)


def wants_kernels(backend: str, x: Tensor) -> bool:
    """Whether this backend would have any kernel run on x's device."""
    return backend == "triton" or (backend == "auto" and hardware.is_gpu(x.device))


def runs_kernels(op: str, x: Tensor, limit: str | None = None) -> bool:
    """Whether `op` runs its kernels on `x`. `limit` says what, if anything, they can't do in this call."""
    backend = get_backend()
    if not wants_kernels(backend, x):
        return False
    if is_exporting() and (backend == "auto" or torch.jit.is_tracing() or _is_onnx_export()):
        return False
    if x.dtype not in KERNEL_DTYPES:
        limit = f"the kernels take float32, float16 and bfloat16, got {x.dtype}"
    elif x.shape[1] * x.shape[2] * x.shape[3] > MAX_SAMPLE_ELEMENTS:
        limit = "the kernels take at most 2**30 elements in one sample of the batch"
    elif forward_ad._current_level >= 0:
        limit = "the kernels have no forward-mode derivative"
    if backend == "triton":
        if reason := limit or hardware.why_kernels_cannot_run(x.device):
            raise RuntimeError(f"{op} can't run on the triton backend: {reason}")
        return True
    reason = limit or hardware.why_kernels_do_not_suit(x.device) or _known_slower(op, x)
    if reason := reason or first_use.objection(op, x):
        _explain_once(reason)
        return False
    return True


def _known_slower(op: str, x: Tensor) -> str | None:
    if op == "bidirectional_cross_attention" and x.dtype == torch.float32 and x.shape[3] > WIDEST_FLOAT32_HEAD:
        return f"the attention kernels don't suit float32 heads wider than {WIDEST_FLOAT32_HEAD}"
    if not torch.compiler.is_compiling() and configs.torch_is_ahead(op, x):
        return f"PyTorch was measured faster at some sizes of {op} on this kind of GPU"
    return None
