"""Checks the ops on the device at hand against their PyTorch forms in float64. Triton has miscompiled on real cards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops import cases
from fusedops.cases import ATTENTION, Op, Setting, as_tuple, op_of
from fusedops.runtime import first_use, hardware, verdicts
from fusedops.runtime.backend import KERNEL_DTYPES, get_backend, use_backend
from fusedops.runtime.verdicts import Use

# Relative L2 error: a few roundings, far below what a miscompiled kernel gives. float32 has room for TF32.
TOLERANCES = {torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
HEAD_WIDTHS = (8, 16, 32, 64)

REMEDY = (
    "Use the PyTorch forms (FUSEDOPS_BACKEND=torch, or --backend torch), or try another version of Triton. "
    "On Hopper, DISABLE_MMA_V3=1 avoids the known compiler faults."
)


@dataclass(frozen=True)
class Result:
    use: Use
    error: float
    """The worst relative L2 error among the outputs and gradients."""

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCES[self.use.dtype]

    @property
    def fault(self) -> str | None:
        found = f"the kernels of {self.use} disagree with PyTorch on {self.use.device}: error {self.error:.1e}"
        return None if self.passed else found

    def __str__(self) -> str:
        return f"{self.use}: error {self.error:.1e}"


def _is_interpreting() -> bool:
    return hardware.triton_version() is not None and hardware.is_interpreting()


def _shapes(name: str, use: Use) -> list[tuple[int, ...]]:
    """Sizes at which the kernels take the aligned paths that detectors do. The interpreter gets smaller ones."""
    small = _is_interpreting() and use.device.type != "meta"
    if isinstance(use.variant, int):
        # Long rows take other kernels than short ones.
        lengths = [70] if small else [1100, 330] if name == ATTENTION else [1100]
        return [(1 if small else 2, tokens, 1 if small else 2, use.variant) for tokens in lengths]
    if use.op == "add_layer_norm":  # PyTorch's CPU form sums the weights' gradients over the tokens in 16 bits.
        return [(2, 64, 7, 10)]
    return [(1, 2, 6, 8) if small else (2, 64, 24, 32)]


def calls(use: Use, device: str = "cpu", mixed: bool = True) -> Iterator[tuple[Op, Sequence[Tensor]]]:
    layout = use.variant if isinstance(use.variant, str) else "contiguous"
    for name, op in cases.OPS.items():
        for shape in _shapes(name, use) if op_of(name) == use.op and op.checked else ():
            yield op, op.inputs(Setting(shape, use.dtype, layout, device, mixed, torch.Generator().manual_seed(0)))


def _evaluate(op: Op, inputs: Sequence[Tensor], backend: str) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    with use_backend(backend), torch.enable_grad():
        outputs = as_tuple(op.call(*leaves))
    generator = torch.Generator().manual_seed(1)
    # Small whole numbers, which every dtype holds exactly.
    grads = [
        torch.empty_like(out).copy_(torch.randint(-3, 4, out.shape, generator=generator, device="cpu"))
        for out in outputs
    ]
    return [x.detach().cpu().double() for x in (*outputs, *torch.autograd.grad(outputs, leaves, grads))]


def measure(use: Use, backend: str = "triton") -> Result:
    """The exact form runs on the CPU, where no fault of the card's reaches it."""
    errors = [torch.zeros((), dtype=torch.float64, device="cpu")]
    for op, inputs in calls(use, mixed=backend == "triton"):  # Stock layers take float32 weights only under autocast.
        found = _evaluate(op, [x.to(use.device) for x in inputs], backend)
        for ours, exact in zip(found, _evaluate(op, [x.double() for x in inputs], "torch"), strict=True):
            # A scalar's gradient is a sum over the map, which may cancel to far less than such sums usually are.
            least = 4 * inputs[0].numel() ** 0.5 if exact.dim() == 0 else 1e-30
            errors.append((ours - exact).norm() / exact.norm().clamp(min=least))
    return Result(use, torch.stack(errors).max().item())


def uses(device: torch.device, dtypes: Sequence[torch.dtype]) -> Iterator[Use]:
    """Every op in both layouts or at the detectors' head widths."""
    for dtype in dtypes:
        for op in cases.OP_NAMES:
            variants = HEAD_WIDTHS[: 1 if _is_interpreting() else None] if op == ATTENTION else cases.LAYOUTS
            yield from (Use.now(op, device, dtype, variant) for variant in variants)


def check(device: torch.device, backend: str, dtypes: Sequence[torch.dtype] = KERNEL_DTYPES) -> Iterator[Result]:
    """Check everything afresh. What is found of the kernels replaces the remembered verdicts."""
    for use in uses(device, dtypes):
        result = measure(use, backend)
        if backend == "triton":
            verdicts.remember(use, result.fault)
        yield result


def backend_taken(device: torch.device) -> tuple[str, str | None]:
    """What the ops run on this device under the backend in force, and why, if that isn't the kernels."""
    backend = get_backend()
    if backend == "torch":
        return "torch", "it was asked for"
    if backend == "triton":
        return "triton", None
    reason = hardware.why_kernels_do_not_suit(device) if hardware.is_gpu(device) else f"the device is {device.type}"
    return "torch" if reason else "triton", reason


def require_correct_kernels(device: torch.device | str, dtypes: Sequence[torch.dtype] = KERNEL_DTYPES) -> None:
    """Under the `triton` backend, raise a RuntimeError, with the remedy, if a kernel is wrong on `device`.

    `auto` needs no such call: it checks each op when it is first used.
    """
    if get_backend() != "triton":
        return
    device = torch.empty(0, device=device).device
    if faults := [fault for use in uses(device, dtypes) if (fault := first_use.objection_to(*use[:4]))]:
        raise RuntimeError(f"The triton backend can't be trusted: {'; '.join(faults)}. {REMEDY}")
