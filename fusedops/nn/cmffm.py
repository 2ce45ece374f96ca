"""Cross-Modal Feature Fusion Module (CMEE-Det, Eqs. 12 to 19)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.batch_norm.tails import Bias
from fusedops.layer_norm import joined_updates
from fusedops.nn.attention import ContextAttention, TokenAttention
from fusedops.nn.common import NormLayer, Pair, reduced, two_maps
from fusedops.nn.sequential import sequential
from fusedops.runtime import arguments
from fusedops.runtime.backend import is_exporting
from fusedops.runtime.layers import is_pointwise, is_stock, linear
from fusedops.runtime.layout import in_layout_of, to_map, to_tokens

ATTENTIONS = {"tokens": TokenAttention, "context": ContextAttention}
_RELU = nn.ReLU()


class CMFFM(nn.Module):
    """Two maps in, one out: cross-attention on a narrow share of the channels, then a convolutional merge.

    Args:
        heads: by default the fewest that are at most 32 wide.
        reduction: the attention is channels // reduction wide.
        attention: "tokens" for softmax attention, or "context" for CMX's linear form.
        kv_stride: average-pool the keys and values by this much.
        printed_eq19: put ReLUs before and after the separable convolution, not one inside it as CMX does.
    """

    printed_eq19 = False  # for whole models pickled before this option

    def __init__(
        self,
        channels: int,
        heads: int | None = None,
        reduction: int = 4,
        attention: str = "tokens",
        kv_stride: int = 1,
        *,
        printed_eq19: bool = False,
        norm_layer: NormLayer = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        arguments.choice("attention", attention, tuple(ATTENTIONS))
        arguments.flag("printed_eq19", printed_eq19)
        width = reduced(channels, reduction)
        self.channels, self.printed_eq19 = channels, printed_eq19
        self.narrow = nn.ModuleList(nn.Linear(channels, 2 * width) for _ in range(2))
        self.attention = ATTENTIONS[attention](width, heads, kv_stride)
        self.widen = nn.ModuleList(nn.Linear(2 * width, channels) for _ in range(2))
        self.stream_norm = nn.ModuleList(nn.LayerNorm(channels) for _ in range(2))
        self.shortcut = nn.Conv2d(2 * channels, channels, 1, bias=False)
        self.reduce = nn.Conv2d(2 * channels, width, 1)
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.expand = nn.Conv2d(width, channels, 1)
        self.expand_norm = norm_layer(channels)
        self.norm = norm_layer(channels)

    def forward(self, a: Pair, b: Tensor | None = None) -> Tensor:
        a, b = two_maps(a, b, self.channels)
        joint = to_map(self._interact([to_tokens(a), to_tokens(b)], a), a)
        shortcut, local = self._shortcut_and_reduce(joint)
        if self.printed_eq19:
            layers = [_RELU, self.depthwise, self.expand, self.expand_norm, _RELU]
        else:
            layers = [self.depthwise, _RELU, self.expand, self.expand_norm]
        return in_layout_of(self.norm(sequential(layers, local, shortcut)), a)

    def _interact(self, tokens: list[Tensor], like: Tensor) -> Tensor:
        """Eqs. 12 to 18: both streams' updated tokens, side by side."""
        (kept_a, shared_a), (kept_b, shared_b) = [
            _narrowed(layer, x).chunk(2, dim=2) for layer, x in zip(self.narrow, tokens)
        ]
        attended_a, attended_b = self.attention([shared_a, shared_b], like)
        hidden = [torch.cat([kept_a, attended_a], dim=2), torch.cat([kept_b, attended_b], dim=2)]
        return joined_updates(tokens, hidden, self.widen, self.stream_norm)

    def _shortcut_and_reduce(self, joint: Tensor) -> tuple[Tensor, Tensor]:
        """Both 1x1s as one product, which reads the joint map once and gives it one gradient."""
        if not (is_pointwise(self.shortcut, biased=False) and is_pointwise(self.reduce, biased=True)):
            return self.shortcut(joint), self.reduce(joint)
        assert self.reduce.bias is not None
        weight = torch.cat([self.shortcut.weight, self.reduce.weight])
        shortcut, local = F.conv2d(joint, weight).split([self.channels, self.reduce.out_channels], dim=1)
        # The bias would cost a pass over both. Here it also makes a copy, or backward would keep the shortcut alive.
        return shortcut, Bias(self.reduce.bias)(local)


def _narrowed(layer: Any, tokens: Tensor) -> Tensor:
    in_place = is_stock(nn.Linear, layer) and not is_exporting()
    return F.relu(linear(tokens, layer.weight, layer.bias) if in_place else layer(tokens))
