"""Multi-Scale Feature Fusion Module (CMEE-Det, Eqs. 7 to 11)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.depthwise import activation_then_depthwise
from fusedops.dynamic_conv import checked_dilations, dynamic_dilated_conv
from fusedops.dynamic_conv.taps import POOLED_SIZE
from fusedops.nn.common import NormLayer, one_map, run, separable
from fusedops.runtime import arguments
from fusedops.runtime.backend import is_exporting
from fusedops.runtime.layers import is_stock
from fusedops.runtime.layout import in_layout_of


class MSFFM(nn.Module):
    """Each map convolved with its own 5x5 average at several dilations, then a 1x1 and a separable convolution.

    Args:
        changeable: the result may be changed in place. If it never is, False can keep one map less for backward.
    """

    changeable = True  # for whole models pickled without it

    def __init__(
        self,
        channels: int,
        dilations: Sequence[int] = (1, 2, 4),
        *,
        changeable: bool = True,
        norm_layer: NormLayer = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        arguments.flag("changeable", changeable)
        arguments.positive_int("channels", channels)
        self.channels, self.changeable = channels, changeable
        self.dilations = tuple(checked_dilations(dilations))
        self.pointwise = nn.Sequential(nn.Conv2d(channels, channels, 1, bias=False), norm_layer(channels), nn.ReLU())
        self.refine = separable(channels, norm_layer)

    def forward(self, x: Tensor) -> Tensor:
        x = one_map("x", x, self.channels)
        # Unscaled, a constant input of 30 overflows float16. The BN that follows cancels the scale.
        context = dynamic_dilated_conv(x, dilations=self.dilations, scale=1 / (POOLED_SIZE**2 * len(self.dilations)))
        if not is_stock(nn.Sequential, self.pointwise, self.refine):
            return in_layout_of(self._finish(self.refine, self.pointwise(context)), x)
        (*before, activation), (depthwise, *after, last) = self.pointwise, self.refine
        refined = run(after, activation_then_depthwise(run(before, context), activation, depthwise))
        return in_layout_of(self._finish(last, refined), x)

    def _finish(self, layer: nn.Module, x: Tensor) -> Tensor:
        """`layer(x)`, such that a host may change it in place: ReLU's backward needs its own result."""
        if not self.changeable or is_exporting() or not torch.is_grad_enabled():
            return layer(x)
        return F.threshold(x, 0.0, 0.0) if is_stock(nn.ReLU, layer) else layer(x).clone()  # threshold keeps its input

    def extra_repr(self) -> str:
        return f"dilations={self.dilations}"
