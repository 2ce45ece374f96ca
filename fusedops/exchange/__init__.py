"""Gated exchange between two streams (MAGE)."""

from torch import Tensor

from fusedops.exchange import torch_form
from fusedops.exchange.autograd import exchange
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layout import in_layout_of

COMBINATIONS = ("product", "mean")


def gated_exchange(
    a: Tensor, b: Tensor, channel_gates: Tensor, spatial_gates: Tensor, *, combine: str = "product"
) -> tuple[Tensor, Tensor]:
    """(a + g[0] * b, b + g[1] * a), where g is the product or the mean of the channel and spatial gates.

    Args:
        a, b: (B, C, H, W). Each result has the layout of its own input.
        channel_gates: (B, 2, C), after their sigmoid.
        spatial_gates: (B, 2, H, W), after their sigmoid.
        combine: "product" or "mean".
    """
    a = arguments.activation("a", a)
    batch, channels, height, width = a.shape
    b = arguments.partner("b", b, a, a.shape)
    channel_gates = arguments.parameter("channel_gates", channel_gates, a, (batch, 2, channels))
    spatial_gates = arguments.parameter("spatial_gates", spatial_gates, a, (batch, 2, height, width))
    arguments.choice("combine", combine, COMBINATIONS)

    if runs_kernels("gated_exchange", a):
        out_a, out_b = exchange(a, b, channel_gates, spatial_gates, combine == "mean")
        return out_a, out_b
    out_a, out_b = torch_form.gated_exchange(a, b, channel_gates, spatial_gates, combine == "mean")
    return in_layout_of(out_a, a), in_layout_of(out_b, b)
