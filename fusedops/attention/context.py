"""Context attention through the Gram matrix: kᵀv is W_k (uᵀu) W_vᵀ, so neither k nor v is computed."""

from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import hardware
from fusedops.runtime.backend import is_exporting
from fusedops.runtime.precision import uncast_matmul, without_autocast

# A softmax weight this far below the largest is zero in float32.
NEGLIGIBLE_LOGIT = -100.0


def context_attention(queries: Tensor, others: Tensor, kv_weight: Tensor, heads: int) -> Tensor:
    """queries · softmax(d^-½ kᵀv) for each head, where `kv_weight` projects the (B, N, C) `others` to k and v."""
    width = int(kv_weight.shape[0]) // 2
    dtype = torch.promote_types(others.dtype, torch.float32)
    # kᵀv sums over all tokens, and overflows float16.
    with without_autocast(others):
        keys, values = kv_weight.to(dtype).reshape(2, heads, width // heads, -1).unbind()
        values = values.transpose(1, 2) * (width // heads) ** -0.5
        if is_exporting():
            logits = _logits_within_half_range(others.to(dtype), keys, values)
        else:
            gram = _WideGram.apply(others) if others.dtype != dtype else uncast_matmul(others.mT, others)
            logits = uncast_matmul(uncast_matmul(keys.flatten(0, 1), gram).unflatten(1, (heads, -1)), values)
        context = logits.softmax(2).to(queries.dtype)
    # One block-diagonal product serves all heads, with no transposed copy of the tokens.
    on_diagonal = torch.eye(heads, dtype=context.dtype, device=context.device)[:, None, :, None]
    blocks = (context[:, :, :, None] * on_diagonal).reshape(queries.shape[0], width, width)
    return torch.bmm(queries, blocks)  # here and below, `@` would fix an exported batch of one


def _logits_within_half_range(tokens: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The logits less their max, for engines that run a graph wholly in half: a mean, scaled back up in two steps."""
    root_count = torch.full_like(tokens[:1, :, :1], 1 / 256).sum().sqrt() * 16
    scaled = tokens / root_count
    gram = torch.bmm(scaled.transpose(1, 2), scaled)
    batch, (heads, head_width, width) = gram.shape[0], keys.shape
    left = torch.bmm(keys.reshape(-1, width).expand(batch, -1, -1), gram).reshape(-1, head_width, width)
    right = values.expand(batch, -1, -1, -1).reshape(-1, width, head_width)
    logits = torch.bmm(left, right).reshape(-1, heads, head_width, head_width)
    logits = logits - logits.amax(2, keepdim=True)
    for _ in range(2):
        logits = torch.maximum(logits, NEGLIGIBLE_LOGIT / root_count) * root_count
    return logits


class _WideGram(torch.autograd.Function):
    """uᵀu of 16-bit tokens in float32, with no float32 copy of them kept."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        if _has_wide_bmm(tokens.device):
            return torch.bmm(tokens.mT, tokens, out_dtype=torch.float32)
        wide = tokens.float()
        return wide.mT @ wide

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (tokens,) = ctx.saved_tensors
        return tokens @ (grad + grad.mT).to(tokens.dtype)


@hardware.constant_while_compiling
def _has_wide_bmm(device: torch.device) -> bool:
    """Whether `bmm` gives a float32 result for 16-bit inputs."""
    if not hasattr(torch.ops.aten.bmm, "dtype") or torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return device.type in ("cuda", "meta") and torch.version.hip is None and not hardware.predates_ampere(device)
