"""Holds `auto` back from kernels until they have matched PyTorch on the card at hand."""

import logging
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import hardware, verdicts
from fusedops.runtime.layout import is_channels_last
from fusedops.runtime.verdicts import Use

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
_CRASHES = ("illegal memory access", "illegal instruction", "misaligned address")

# The op whose kernels lie in each package of ours, where the names differ.
_OPS = {
    "attention": "bidirectional_cross_attention",
    "batch_norm": "batch_norm_act",
    "depthwise": "depthwise_conv3x3",
    "dynamic_conv": "dynamic_dilated_conv",
    "exchange": "gated_exchange",
    "hybrid_pool": "hybrid_pool_diff_conv",
    "layer_norm": "add_layer_norm",
}

_one_at_a_time = threading.Lock()


def objection(op: str, x: Tensor) -> str | None:
    """Why `op`'s kernels can't be trusted with x, if they can't. The first such call checks them."""
    if "attention" in op:
        return objection_to(op, x.device, x.dtype, operator.index(x.shape[3]))
    return objection_to(op, x.device, x.dtype, "channels_last" if is_channels_last(x) else "contiguous")


@hardware.constant_while_compiling
def objection_to(op: str, device: torch.device, dtype: torch.dtype, variant: str | int) -> str | None:
    use = Use.now(op, device, dtype, variant)
    if use in verdicts.known:
        return verdicts.known[use]
    from fusedops import cases  # It imports every op, and they import this.

    with _one_at_a_time:
        if op not in cases.OP_NAMES:  # Another package's kernel, which has its own check.
            verdicts.remember(use, None, lasting=False)
        elif not verdicts.recall(use):
            if hardware.is_capturing(device):
                return f"{use} can't be checked during a graph capture; run a step before capturing"
            if not _judge(use):
                return f"there was no memory to check {use}; the next call tries again"
    return verdicts.known[use]


def _judge(use: Use) -> bool:
    """Whether a verdict was reached."""
    from fusedops import selfcheck

    try:
        verdicts.remember(use, _in_isolation(use.device, lambda: selfcheck.measure(use).fault))
    except Exception as error:  # Triton's errors have no common base.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or _mentions(error, _OUT_OF_MEMORY):
            return False
        # A full disk or a missing library is no fault of the kernels', and may be mended by the next run.
        verdicts.remember(use, _failure(use, error), lasting=_is_compile_error(error) or _mentions(error, _CRASHES))
    return True


def _in_isolation(device: torch.device, work: Callable[[], str | None]) -> str | None:
    """A new thread has none of the caller's autocast, grad mode, hooks, default device, fake tensors or tracing."""

    def run() -> str | None:
        # Backward stays on this thread, since the caller may be autograd's own, recomputing for a checkpoint.
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    with _allowing_waits(device), ThreadPoolExecutor(1, "fusedops-check") as thread:
        return thread.submit(run).result()


@contextmanager
def _allowing_waits(device: torch.device) -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def op_in(launcher: str) -> str:
    """The op that a launcher, "fusedops.package.module:function", belongs to."""
    package = launcher.split(".")[1]
    return _OPS.get(package, package)


def withdraw(op: str, arguments: Sequence[Any], error: Exception) -> None:
    """A kernel that passed may still fail to compile for other sizes or options. `auto` then gives the op up."""
    if not _is_compile_error(error):
        return
    # Weights and statistics may be wider than the activations.
    x = min((x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()), key=Tensor.element_size)
    kind = (op, x.device, x.dtype)
    passed = [use for use, fault in list(verdicts.known.items()) if use[:3] == kind and not fault]
    for use in passed:
        verdicts.remember(use, _failure(use, error))
    if passed:
        message = "%s failed to compile for this call. From now on auto takes its PyTorch form, so run the step again"
        logging.getLogger("fusedops").error(message, op)


def _failure(use: Use, error: Exception) -> str:
    cause = str(error).strip().splitlines()[-1:]
    return f"the kernels of {use} failed to run on {use.device}: {': '.join([type(error).__name__, *cause])}"


def _is_compile_error(error: Exception) -> bool:
    from triton.errors import TritonError

    return isinstance(error, TritonError) or _mentions(error, ("PassManager::run failed",))


def _mentions(error: Exception, signs: tuple[str, ...]) -> bool:
    return any(sign in str(error) for sign in signs)
