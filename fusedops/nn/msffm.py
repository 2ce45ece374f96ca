"""Multi-Scale Feature Fusion Module (CMEE-Det, Eqs. 7 to 11)."""

from collections.abc import Sequence

from torch import Tensor, nn

from fusedops.dynamic_conv import checked_dilations, dynamic_dilated_conv
from fusedops.dynamic_conv.taps import POOLED_SIZE
from fusedops.nn.common import NormLayer, one_map, separable
from fusedops.nn.sequential import Sequential, sequential, unpacked
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of


class MSFFM(nn.Module):
    """Each map convolved with its own 5x5 average at several dilations, then a 1x1 and a separable convolution.

    Args:
        shortcut: add the input. The paper has no such path, and its 17x17 window alone blurs small objects.
    """

    shortcut = False  # for whole models pickled before this option

    def __init__(
        self,
        channels: int,
        dilations: Sequence[int] = (1, 2, 4),
        shortcut: bool = False,
        *,
        norm_layer: NormLayer = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        arguments.positive_int("channels", channels)
        arguments.flag("shortcut", shortcut)
        self.channels, self.shortcut = channels, shortcut
        self.dilations = tuple(checked_dilations(dilations))
        self.pointwise = Sequential(nn.Conv2d(channels, channels, 1, bias=False), norm_layer(channels), nn.ReLU())
        self.refine = separable(channels, norm_layer)

    def forward(self, x: Tensor) -> Tensor:
        x = one_map("x", x, self.channels)
        # Unscaled, a constant input of 30 overflows float16. The BN that follows cancels the scale.
        context = dynamic_dilated_conv(x, dilations=self.dilations, scale=1 / (POOLED_SIZE**2 * len(self.dilations)))
        layers = unpacked(self.pointwise) + unpacked(self.refine)
        return in_layout_of(sequential(layers, context, x if self.shortcut else None, changeable=True), x)

    def extra_repr(self) -> str:
        return f"dilations={self.dilations}, shortcut={self.shortcut}"
