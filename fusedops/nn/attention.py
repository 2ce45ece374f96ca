"""The two ways in which CMFFM and BiTE let one stream's tokens read the other's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.attention import MAX_HEAD_WIDTH, bidirectional_cross_attention
from fusedops.attention.autograd import ProjectedAttention
from fusedops.attention.context import context_attention
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels
from fusedops.runtime.layers import is_linear
from fusedops.runtime.layout import poolable, to_map, to_tokens

DEFAULT_HEAD_WIDTH = 32


class _CrossAttention(nn.Module):
    project: Any

    def __init__(self, width: int, heads: int | None, kv_stride: int, projections: int, widest_head: int) -> None:
        super().__init__()
        arguments.positive_int("kv_stride", kv_stride)
        valid = [count for count in range(1, width + 1) if width % count == 0 and width // count <= widest_head]
        if heads is None:
            heads = next(count for count in valid if width // count <= DEFAULT_HEAD_WIDTH)
        arguments.positive_int("heads", heads)
        arguments.choice(f"heads, for an attention width of {width},", heads, valid)
        self.heads, self.head_width, self.kv_stride = heads, width // heads, kv_stride
        self.project = nn.ModuleList(nn.Linear(width, projections * width, bias=False) for _ in range(2))

    def _pooled(self, tokens: Tensor, like: Tensor) -> Tensor:
        if self.kv_stride == 1:
            return tokens
        x = poolable(to_map(tokens, like))
        # Inductor gets a cut window's gradient wrong unless padding isn't counted.
        return to_tokens(F.avg_pool2d(x, self.kv_stride, ceil_mode=True, count_include_pad=False))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kv_stride={self.kv_stride}"


class TokenAttention(_CrossAttention):
    """Softmax attention over the other stream's tokens. `project` gives each stream's q, k and v."""

    def __init__(self, width: int, heads: int | None, kv_stride: int) -> None:
        super().__init__(width, heads, kv_stride, 3, MAX_HEAD_WIDTH)

    def forward(
        self, tokens: Sequence[Tensor], like: Tensor, residual: bool = False, gates: Tensor | None = None
    ) -> Sequence[Tensor]:
        """`tokens` are two (B, N, width) from maps the size of `like`; `gates` has 2 * width entries."""
        factors = (None, None) if gates is None else gates.reshape(2, self.heads, self.head_width).unbind()
        stock = all(is_linear(project, biased=False) for project in self.project)
        fusable = stock and torch.is_grad_enabled() and self.kv_stride == 1
        if fusable and runs_kernels("bidirectional_cross_attention", self._heads(tokens[0])):
            weights = [project.weight.to(tokens[0].dtype) for project in self.project]
            return ProjectedAttention.apply(*tokens, *weights, *factors, self.heads, residual)
        a, b = (self._qkv(project(stream), like) for project, stream in zip(self.project, tokens))
        residuals = [self._heads(stream) if residual else None for stream in tokens]
        return [out.flatten(2) for out in bidirectional_cross_attention(a, b, residuals=residuals, gates=factors)]

    def _qkv(self, projected: Tensor, like: Tensor) -> list[Tensor]:
        q, k, v = projected.split(self.heads * self.head_width, dim=2)
        return [self._heads(x) for x in (q, self._pooled(k, like), self._pooled(v, like))]

    def _heads(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(tokens.shape[0], tokens.shape[1], self.heads, self.head_width)


class ContextAttention(_CrossAttention):
    """CMX's linear form, u_a · softmax(d^-½ k_bᵀ v_b). `project` holds each stream's k and v weights."""

    def __init__(self, width: int, heads: int | None, kv_stride: int) -> None:
        super().__init__(width, heads, kv_stride, 2, width)

    def forward(self, tokens: Sequence[Tensor], like: Tensor) -> Sequence[Tensor]:
        return [
            self._attend(tokens[own], self._pooled(tokens[other], like), self.project[other])
            for own, other in ((0, 1), (1, 0))
        ]

    def _attend(self, queries: Tensor, others: Tensor, project: Any) -> Tensor:
        if is_linear(project, biased=False):
            return context_attention(queries, others, project.weight, self.heads)
        identity = torch.eye(2 * self.heads * self.head_width, device=others.device)
        return context_attention(queries, project(others), identity, self.heads)
