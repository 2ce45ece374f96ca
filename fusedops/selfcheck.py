"""Checks the ops on the device at hand against their PyTorch forms in float64. Triton has miscompiled on real cards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops.gate_inputs import gate_inputs
from fusedops.nn import functional
from fusedops.runtime import hardware
from fusedops.runtime.backend import KERNEL_DTYPES, get_backend, use_backend
from fusedops.sigmoid_gate import three_uses

# Relative L2 error: a few roundings, far below what a miscompiled kernel gives. float32 has room for TF32.
TOLERANCES = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}

REMEDY = (
    "Use the PyTorch forms (FUSEDOPS_BACKEND=torch, or --backend torch), or try another version of Triton. "
    "On Hopper, DISABLE_MMA_V3=1 avoids the known compiler faults."
)


@dataclass(frozen=True)
class Result:
    case: str
    dtype: torch.dtype
    error: float
    """The worst relative L2 error among the outputs and gradients."""

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCES[self.dtype]

    def __str__(self) -> str:
        return f"{self.case}, {str(self.dtype).removeprefix('torch.')}: error {self.error:.1e}"


def _attention(a: Tensor, b: Tensor, residual: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    return fusedops.bidirectional_cross_attention(
        a.unbind(2), b.unbind(2), residuals=(residual, None), gates=(gate, gate)
    )


def _gate_inputs(a: Tensor, b: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    first, second = (torch.nn.Conv2d(1, 1, 1, device="meta") for _ in range(2))
    first._parameters.update(weight=parameters[0], bias=parameters[1])
    second._parameters.update(weight=parameters[2], bias=parameters[3])
    return gate_inputs(a, b, first, second)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    """A training call, and then one that reads the running statistics that it left."""
    running = torch.zeros_like(weight), torch.ones_like(weight)
    trained = fusedops.batch_norm_act(x, *running, weight, bias, True, 0.5)
    return fusedops.batch_norm_act(trained, *running, weight, bias, activation=None, residual=residual)


def _cases() -> Iterator[tuple[str, Callable[..., Any], list[Tensor]]]:
    """Sizes at which the kernels take the aligned paths that detectors do. The interpreter gets smaller ones."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    small = hardware.triton_version() is not None and hardware.is_interpreting()
    shape = batch, channels, height, width = (1, 2, 6, 8) if small else (2, 64, 24, 32)
    taps, by_channel = random(channels, 1, 3, 3), random(channels)
    for name, layout in (("contiguous", torch.contiguous_format), ("channels-last", torch.channels_last)):
        a, b = (random(shape).contiguous(memory_format=layout) for _ in range(2))
        gates = [random(batch, 2, channels).sigmoid(), random(batch, 2, height, width).sigmoid()]
        yield f"hybrid_pool_diff_conv, {name}", fusedops.hybrid_pool_diff_conv, [a, b, by_channel.sigmoid(), taps]
        yield f"dynamic_dilated_conv, {name}", fusedops.dynamic_dilated_conv, [a]
        yield f"gated_exchange, {name}", fusedops.gated_exchange, [a, b, *gates]
        yield f"batch_norm_act, {name}", _batch_norm, [a + 1, by_channel.sigmoid(), random(channels), b]
        # Whole numbers, so that no rounding flips the ReLU.
        hidden_layer = [random(channels, 2 * channels, 1, 1).sign(), by_channel.round() + 0.5]
        inputs = [a.round(), b.round(), *hidden_layer, random(2, channels, 1, 1), random(2)]
        yield f"MAGE's gate inputs, {name}", _gate_inputs, inputs
    yield "depthwise_conv3x3", functools.partial(functional.depthwise_conv3x3, activation="gelu"), [a, taps, by_channel]
    yield "sigmoid_gate", functional.sigmoid_gate, [a, b]
    yield "the sum of EFEM's gradients", three_uses, [a]
    yield "add_layer_norm", functional.add_layer_norm, [random(2, 70, 64), random(2, 70, 64), random(64), random(64)]
    for head in (8,) if small else (8, 16, 32, 64):
        inputs = [random(1, 330, 3, 2, head), random(1, 70, 3, 2, head), random(1, 330, 2, head), random(2, head)]
        yield f"bidirectional_cross_attention, width {head}", _attention, inputs


def _evaluate(op: Callable[..., Any], inputs: Sequence[Tensor], backend: str) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with use_backend(backend), torch.enable_grad():
        outputs = op(*leaves)
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    generator = torch.Generator().manual_seed(1)
    # Small whole numbers, which every dtype holds exactly.
    grads = [torch.empty_like(out).copy_(torch.randint(-3, 4, out.shape, generator=generator)) for out in outputs]
    return [x.detach().cpu().double() for x in (*outputs, *torch.autograd.grad(outputs, leaves, grads))]


def check(device: torch.device, backend: str, dtypes: Sequence[torch.dtype] = KERNEL_DTYPES) -> Iterator[Result]:
    for dtype in dtypes:
        for case, op, inputs in _cases():
            rounded = [x.to(dtype) for x in inputs]
            found = _evaluate(op, [x.to(device) for x in rounded], backend)
            expected = _evaluate(op, [x.double() for x in rounded], "torch")
            errors = torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in zip(found, expected)])
            yield Result(case, dtype, errors.max().item())


def backend_taken(device: torch.device) -> tuple[str, str | None]:
    """What the ops run on this device under the backend in force, and why, if that isn't the kernels."""
    backend = get_backend()
    if backend == "torch":
        return "torch", "it was asked for"
    if backend == "triton":
        return "triton", None
    reason = hardware.why_kernels_do_not_suit(device) if device.type == "cuda" else f"the device is {device.type}"
    return "torch" if reason else "triton", reason


def require_correct_kernels(device: torch.device | str, dtypes: Sequence[torch.dtype] = KERNEL_DTYPES) -> None:
    """Raise a RuntimeError, with the remedy, if the kernels would run on `device` and are wrong there."""
    device = torch.device(device)
    if backend_taken(device)[0] == "torch":
        return
    try:
        wrong = [str(result) for result in check(device, "triton", dtypes) if not result.passed]
    except Exception as error:  # Triton's errors have no common base.
        raise RuntimeError(f"The kernels failed to run on {device}: {error}\n{REMEDY}") from error
    if wrong:
        raise RuntimeError(f"The kernels disagree with PyTorch on {device} ({'; '.join(wrong)}). {REMEDY}")
