"""A case is one function at one size; a trial is one variant of it, ready to be checked and timed."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedops.cases import Setting, as_tuple
from kernels_bench.timing.variants import REFERENCE, Variant

Groups = list[Sequence[Tensor]]

WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}
# Errors this small pass even where plain PyTorch happens to do more than twice as well.
ROUNDING = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
# The same for layers, where rounding can flip a ReLU or move a maximum, and so change a gradient by far more.
ROUNDING_IN_LAYERS = {torch.bfloat16: 5e-2, torch.float16: 2e-2, torch.float32: 1e-2}
# However badly plain PyTorch does, a first result this far off never passes. Later ones, deep in an untrained
# network, can be that far off from rounding alone.
MEANINGLESS = 0.5


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Trial:
    evidence: Callable[[], Groups]
    """The results to check. Each group of tensors is judged as one vector."""
    steps: Mapping[str, Callable[[], Sequence[Tensor]]]
    capturable: Sequence[str] = ()
    resident_bytes: int = 0
    """Held between calls, and counted in the peak."""
    self_capturing: Mapping[str, Callable[[], Callable[[], Any]]] = field(default_factory=dict)
    """For the steps that make their own graphs: what captures one, and returns the call that replays it."""


@dataclass(frozen=True)
class Case:
    name: str
    setting: Setting
    variants: Sequence[str]
    build: Callable[[Variant, torch.dtype], Trial]
    """Builds on the same random values each time, widened to the dtype that is asked for."""
    main_step: str = "forward_backward"
    work: tuple[str, int] | None = None
    """What one main step gets through: ("bytes" | "scores" | "images", count)."""
    has_layers: bool = False

    @property
    def labels(self) -> dict[str, Any]:
        shape, dtype = list(self.setting.shape), str(self.setting.dtype).removeprefix("torch.")
        return {"name": self.name, "shape": shape, "dtype": dtype, "layout": self.setting.layout}


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """‖found - expected‖ / ‖expected‖ over all the tensors. NaN if there is one, which no comparison passes."""
    errors, norms = [], []
    for one, other in zip(found, expected, strict=True):
        if one.shape != other.shape:
            raise WrongResult(f"a result has shape {tuple(one.shape)}, not {tuple(other.shape)}")
        wide = other.detach().to(torch.promote_types(other.dtype, torch.float32))
        errors.append(torch.linalg.vector_norm(one.detach() - wide, dtype=torch.float64))
        norms.append(torch.linalg.vector_norm(wide, dtype=torch.float64))
    return (torch.stack(errors).norm() / torch.stack(norms).norm().clamp(min=1e-300)).item()


class Judge:
    """Passes a trial whose error against the plain form in a wider dtype is at most twice the plain form's own."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @functools.cached_property
    def _standard(self) -> tuple[Groups, list[float]]:
        dtype = self.case.setting.dtype
        with REFERENCE.scope():
            expected = self.case.build(REFERENCE, WIDER[dtype]).evidence()
            rounded = self.case.build(REFERENCE, dtype).evidence()
        least = (ROUNDING_IN_LAYERS if self.case.has_layers else ROUNDING)[dtype]
        errors = [distance(*pair) for pair in zip(rounded, expected, strict=True)]
        first, *later = (max(least, 2 * error) if math.isfinite(error) else least for error in errors)
        return expected, [min(first, MEANINGLESS), *later]

    def prepare(self) -> None:
        """Compute the reference now, outside any variant's scope and before its memory is taken."""
        _ = self._standard

    def check(self, trial: Trial) -> float:
        """The trial's largest error. Raises WrongResult if any is too large."""
        expected, tolerances = self._standard
        errors = [distance(*pair) for pair in zip(trial.evidence(), expected, strict=True)]
        for index, (error, tolerance) in enumerate(zip(errors, tolerances)):
            if not error <= tolerance:
                raise WrongResult(f"result {index} is {error:.2g} from the reference; {tolerance:.2g} would pass")
        return max(errors)


def widened(inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [x.detach().to(dtype).requires_grad_() for x in inputs]


def gradient_trial(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    setting: Setting,
    parameters: Sequence[Tensor] = (),
) -> Trial:
    """Forward as in training, and forward + backward from random gradients in the setting's layout."""
    leaves = [*inputs, *parameters]
    incoming: list[Tensor] = []

    def random_like(out: Tensor) -> Tensor:
        values = setting.map() if out.shape == setting.shape else setting.leaf(*out.shape)
        return values.detach().to(out.dtype)

    def forward() -> Sequence[Tensor]:
        return [out.detach() for out in as_tuple(function(*inputs))]

    def forward_backward() -> Sequence[Tensor]:
        outputs = as_tuple(function(*inputs))
        if not incoming:
            torch.manual_seed(1)
            incoming.extend(map(random_like, outputs))
        return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, incoming)]

    steps: dict[str, Callable[[], Sequence[Tensor]]] = {"forward": forward, "forward_backward": forward_backward}

    def evidence() -> Groups:
        results = steps["forward_backward"]()
        outputs, gradients = results[: len(incoming)], results[len(incoming) :]
        maps = [gradient for gradient in gradients if gradient.shape == inputs[0].shape]
        # Alone, a scalar's gradient can cancel to nearly nothing, and that of a bias before a BatchNorm always does.
        rest = [gradient for gradient in gradients if gradient.shape != inputs[0].shape]
        return [group for group in (*([x] for x in (*outputs, *maps)), rest) if group]

    return Trial(evidence, steps, capturable=list(steps))
