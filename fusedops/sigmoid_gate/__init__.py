"""EFEM's two ends (CMEE-Det, Eqs. 5 and 6): the sigmoid, multiply and add, and the sum of its input's gradients."""

from collections.abc import Callable

from torch import Tensor

from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of
from fusedops.runtime.registry import needs_backward
from fusedops.sigmoid_gate.autograd import Difference, ThreeUses, self_gate


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    """x + x * sigmoid(logits), for two (B, C, H, W) maps."""
    x = arguments.activation("x", x)
    logits = arguments.partner("logits", logits, x, x.shape)
    if runs_kernels("sigmoid_gate", x):
        return self_gate(x, logits)[0]
    return in_layout_of(x + x * logits.sigmoid(), x)


def three_uses(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x three times over. The kernels add the three gradients in one pass, where autograd would take two."""
    return ThreeUses.apply(x, 1.0) if _adds_gradients(x) else (x, x, x)


def three_uses_one_subtracted(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor], Tensor]:
    """The second is a function that subtracts x, and takes no pass to negate the gradient."""
    if not _adds_gradients(x):
        return x, lambda other: other - x, x
    first, second, third = ThreeUses.apply(x, -1.0)
    return first, lambda other: Difference.apply(other, second), third


def _adds_gradients(x: Tensor) -> bool:
    return needs_backward([x]) and runs_kernels("sigmoid_gate", x)
