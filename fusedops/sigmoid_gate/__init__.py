"""EFEM's two ends (CMEE-Det, Eqs. 5 and 6): the sigmoid, multiply and add, and the sum of its input's gradients."""

from torch import Tensor

from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of
from fusedops.runtime.registry import needs_backward
from fusedops.sigmoid_gate.autograd import ThreeUses, self_gate


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    """x + x * sigmoid(logits), for two (B, C, H, W) maps."""
    x = arguments.activation("x", x)
    logits = arguments.partner("logits", logits, x, x.shape)
    if runs_kernels("sigmoid_gate", x):
        return self_gate(x, logits)[0]
    return in_layout_of(x + x * logits.sigmoid(), x)


def three_uses(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x three times over. The kernels add the three gradients in one pass, where autograd would take two."""
    return ThreeUses.apply(x) if needs_backward([x]) and runs_kernels("sigmoid_gate", x) else (x, x, x)
