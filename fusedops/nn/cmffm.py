"""Cross-Modal Feature Fusion Module (CMEE-Det, Eqs. 12 to 19)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.depthwise import depthwise_conv3x3
from fusedops.layer_norm import joined_add_layer_norms
from fusedops.nn.attention import ContextAttention, TokenAttention
from fusedops.nn.common import NormLayer, Pair, reduced, two_maps
from fusedops.runtime import arguments
from fusedops.runtime.layout import in_layout_of, to_map, to_tokens

ATTENTIONS = {"tokens": TokenAttention, "context": ContextAttention}


class CMFFM(nn.Module):
    """Two maps in, one out: cross-attention on a narrow share of the channels, then a convolutional merge.

    Args:
        heads: by default the fewest that are at most 32 wide.
        reduction: the attention is channels // reduction wide.
        attention: "tokens" for softmax attention, or "context" for CMX's linear form.
        kv_stride: average-pool the keys and values by this much.
    """

    def __init__(
        self,
        channels: int,
        heads: int | None = None,
        reduction: int = 4,
        attention: str = "tokens",
        kv_stride: int = 1,
        *,
        norm_layer: NormLayer = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        arguments.choice("attention", attention, tuple(ATTENTIONS))
        width = reduced(channels, reduction)
        self.channels = channels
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
        local = depthwise_conv3x3(self.reduce(joint), self.depthwise.weight, self.depthwise.bias, "relu")
        return in_layout_of(self.norm(self.shortcut(joint) + self.expand_norm(self.expand(local))), a)

    def _interact(self, tokens: list[Tensor], like: Tensor) -> Tensor:
        """Eqs. 12 to 18: both streams' updated tokens, side by side."""
        kept, shared = zip(*[F.relu(narrow(x)).chunk(2, dim=2) for narrow, x in zip(self.narrow, tokens)])
        attended = self.attention(shared, like)
        updates = [widen(torch.cat([y, t], dim=2)) for widen, y, t in zip(self.widen, kept, attended)]
        norms: list[nn.LayerNorm] = list(self.stream_norm)  # type: ignore[arg-type]
        streams = [(x, update, norm.weight, norm.bias) for x, update, norm in zip(tokens, updates, norms)]
        return joined_add_layer_norms(streams, [norm.eps for norm in norms])
