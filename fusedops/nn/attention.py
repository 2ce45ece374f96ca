"""The two ways in which CMFFM and BiTE let one stream's tokens read the other's."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.attention import MAX_HEAD_WIDTH, bidirectional_cross_attention, packed_cross_attention
from fusedops.runtime import arguments
from fusedops.runtime.layout import to_map, to_tokens

DEFAULT_HEAD_WIDTH = 32

# A softmax weight this far below the largest is zero in float32.
NEGLIGIBLE_LOGIT = -100.0


class _CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int | None, kv_stride: int, projections: int, widest_head: int) -> None:
        super().__init__()
        arguments.positive_int("kv_stride", kv_stride)
        valid = [count for count in range(1, width + 1) if width % count == 0 and width // count <= widest_head]
        if heads is None:
            heads = next(count for count in valid if width // count <= DEFAULT_HEAD_WIDTH)
        arguments.choice(f"heads, for an attention width of {width},", heads, valid)
        self.heads, self.head_width, self.kv_stride = heads, width // heads, kv_stride
        self.project = nn.ModuleList(nn.Linear(width, projections * width, bias=False) for _ in range(2))

    def _pooled(self, tokens: Tensor, like: Tensor) -> Tensor:
        if self.kv_stride == 1:
            return tokens
        return to_tokens(F.avg_pool2d(to_map(tokens, like), self.kv_stride, ceil_mode=True))

    def _split(self, tokens: Tensor, *parts: int) -> Tensor:
        return tokens.reshape(tokens.shape[0], tokens.shape[1], *parts, self.heads, self.head_width)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kv_stride={self.kv_stride}"


class TokenAttention(_CrossAttention):
    """Softmax attention over the other stream's tokens. `project` gives each stream's q, k and v."""

    def __init__(self, width: int, heads: int | None, kv_stride: int) -> None:
        super().__init__(width, heads, kv_stride, 3, MAX_HEAD_WIDTH)

    def forward(
        self, tokens: Sequence[Tensor], like: Tensor, residual: bool = False, gates: Tensor | None = None
    ) -> list[Tensor]:
        """`tokens` are two (B, N, width) from maps the size of `like`; `gates` has 2 * width entries."""
        projected = [project(stream) for project, stream in zip(self.project, tokens)]
        residuals = [self._split(stream) if residual else None for stream in tokens]
        factors = (None, None) if gates is None else gates.reshape(2, self.heads, self.head_width).unbind()
        if self.kv_stride == 1:
            outputs = packed_cross_attention(
                self._split(projected[0], 3), self._split(projected[1], 3), residuals, factors
            )
        else:
            a, b = (self._with_pooled_keys(qkv, like) for qkv in projected)
            outputs = bidirectional_cross_attention(a, b, residuals=residuals, gates=factors)
        return [out.flatten(2) for out in outputs]

    def _with_pooled_keys(self, qkv: Tensor, like: Tensor) -> list[Tensor]:
        width = self.heads * self.head_width
        q, kv = qkv.split([width, 2 * width], dim=2)
        return [self._split(q), *self._split(self._pooled(kv, like), 2).unbind(2)]


class ContextAttention(_CrossAttention):
    """CMX's linear form, u_a · softmax(d^-½ k_bᵀ v_b). `project` holds each stream's k and v weights.

    kᵀv is W_k (uᵀu) W_vᵀ, so neither k nor v is computed.
    """

    def __init__(self, width: int, heads: int | None, kv_stride: int) -> None:
        super().__init__(width, heads, kv_stride, 2, width)

    def forward(self, tokens: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        with torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False):
            contexts = [self._context(self._pooled(u, like), kv) for u, kv in zip(tokens, self.project)]
        return [
            (self._split(u).transpose(1, 2) @ context.to(u.dtype)).transpose(1, 2).flatten(2)
            for u, context in zip(tokens, contexts[::-1])
        ]

    def _context(self, u: Tensor, kv: nn.Module) -> Tensor:
        """(B, heads, d, d), in float32. No step leaves float16's range, should an exported graph run in half."""
        dtype = torch.promote_types(u.dtype, torch.float32)
        root_count = u.new_ones(u.shape[1], dtype=dtype).div(256).sum().sqrt() * 16
        scaled = u.to(dtype) / root_count
        mean_gram = scaled.transpose(1, 2) @ scaled
        keys, values = kv.get_parameter("weight").to(dtype).reshape(2, self.heads, self.head_width, -1).unbind()
        logits = keys @ mean_gram[:, None] @ values.transpose(1, 2) * self.head_width**-0.5
        logits = logits - logits.amax(2, keepdim=True).detach()
        for _ in range(2):
            logits = torch.maximum(logits, NEGLIGIBLE_LOGIT / root_count) * root_count
        return logits.softmax(2)
