"""Drives the real launchers on meta tensors, and compiles what they launch for cards that aren't there."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import fusedops
from fusedops.runtime import hardware, launch

# Shared memory that one program may use, in bytes.
SHARED_MEMORY = {
    "sm_80": 166_912,
    "sm_86": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "sm_120": 101_376,
    "gfx942": 65_536,
}


# The arguments that attention's online kernels still use for a head that the survey found bounded.
_WHEN_BOUNDED = {
    "attention_forward": ("survey", "residual", "gate", "out", "ungated", "log_sums"),
    "attention_backward_queries": ("grad", "gate", "ungated", "log_sums", "passed_on", "gate_sums", "deltas"),
    "attention_backward_keys": (),
}


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]
    in_backward: bool = False

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.args)) | self.options

    @property
    def tensors(self) -> list[Tensor]:
        """Those that it reads or writes. Where attention chooses on the device, every head counts as bounded."""
        arguments, found = dict(zip(self.kernel.arg_names, self.args)), list[Tensor]()
        if (survey := arguments.get("survey")) is not None:
            used = _WHEN_BOUNDED.get(self.name, arguments)
            if self.name == "attention_survey" and survey.q is arguments["q"]:  # Nothing is packed.
                used = ("q", "k")
            arguments = {name: value for name, value in arguments.items() if name in used}
        launch.map_tensors(found.append, tuple(arguments.values()))
        return found


# The convolutions, and where their input and then their weight are among the arguments.
_CONVOLUTIONS = {torch.ops.aten.convolution.default: 0, torch.ops.aten.convolution_backward.default: 1}


def _in_cudnns_layout(result: Any, x: Tensor, weight: Tensor) -> Any:
    """cuDNN answers a channels-last input or weight in kind, but the meta device always answers contiguously."""
    if isinstance(result, Tensor):
        either = torch.channels_last in (suggest_memory_format(x), suggest_memory_format(weight))
        return torch.empty_like(result, memory_format=torch.channels_last if either else torch.contiguous_format)
    return None if result[0] is None else _in_cudnns_layout(result[0], x, weight), *result[1:]


class _RunLaunchers(TorchDispatchMode):
    """Meta tensors would reach an op's fake; this sends them to its real implementation."""

    def __init__(self, on_call: Callable[..., None] | None) -> None:
        super().__init__()
        self.on_call = on_call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "fusedops":
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        result = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS:
            result = _in_cudnns_layout(result, *args[_CONVOLUTIONS[func] :][:2])
        if self.on_call is not None:
            self.on_call(func, args, kwargs or {}, result)
        return result


@contextmanager
def recording(architecture: str, on_call: Callable[..., None] | None = None) -> Iterator[list[Launch]]:
    """Collect the kernel launches made on meta tensors; `on_call` sees every PyTorch call beside them."""
    launches: list[Launch] = []

    def record(kernel: Any, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        launches.append(Launch(kernel, programs, args, options, torch._C._current_graph_task_id() != -1))

    launch.interceptor = record
    hardware.assumed_architecture = architecture
    try:
        with fusedops.use_backend("triton"), _RunLaunchers(on_call):
            yield launches
    finally:
        launch.interceptor = hardware.assumed_architecture = None


@dataclass
class _AbsentCard:
    architecture: str

    def get_current_device(self) -> str:
        return self.architecture  # Triton keys its caches by this.

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture[3:]), 32)
        return GPUTarget("hip", self.architecture, 64)


@functools.cache
def _binder(kernel: Any, architecture: str) -> Callable[..., Any]:
    backend = make_backend(_AbsentCard(architecture).get_current_target())
    return create_function_from_signature(kernel.signature, kernel.params, backend)


def specialisation(architecture: str, call: Launch) -> str:
    """Equal for launches that Triton serves with one compiled kernel."""
    _, key, options = _binder(call.kernel, architecture)(*call.args, **call.options)
    return f"{call.kernel.__module__}.{call.name} {key} {sorted(options.items())}"


def compile_for(architecture: str, call: Launch) -> Any:
    """The kernel, specialised as in the real launch. This process can launch nothing afterwards."""
    triton.runtime.driver.set_active(_AbsentCard(architecture))
    return call.kernel.run(*call.args, grid=(call.programs,), warmup=True, **call.options)
