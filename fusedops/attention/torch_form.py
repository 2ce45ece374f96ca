"""One direction of the cross-attention in PyTorch, on `scaled_dot_product_attention`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedops.runtime import hardware
from fusedops.runtime.backend import is_exporting

QUERIES_PER_CHUNK = 256


def gated_attention(
    q: Tensor, k: Tensor, v: Tensor, residual: Tensor | None, gate: Tensor | None, scale: float
) -> Tensor:
    out = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale).transpose(1, 2)
    if gate is None and residual is None and out.requires_grad and not is_exporting():
        # SDPA's backward needs its own result, and the caller may change ours in place.
        return out.to(q.dtype, memory_format=torch.contiguous_format, copy=True)
    if gate is not None:
        out = out * gate
    if residual is not None:
        out = out + residual
    return out.to(q.dtype).contiguous()


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """SDPA, kept off its fallback, which stores every score."""
    if scale <= 0:  # SDPA's kernels assume a positive scale.
        q, scale = q * scale, 1.0
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():  # That exporter has no SDPA before opset 14.
        return ((q * scale) @ k.transpose(2, 3)).softmax(3) @ v
    if is_exporting():
        return F.scaled_dot_product_attention(q, k, v, scale=scale)
    if not has_fused_sdpa(q):
        chunks = q.split(QUERIES_PER_CHUNK, dim=2)
        attend = F.scaled_dot_product_attention
        return torch.cat([checkpoint(attend, chunk, k, v, scale=scale, use_reentrant=False) for chunk in chunks], dim=2)
    width = q.shape[3]
    out = F.scaled_dot_product_attention(_fusable(q), _fusable(k), _fusable(v), scale=scale)
    return out if out.shape[3] == width else out[..., :width]


def has_fused_sdpa(q: Tensor) -> bool:
    if not q.is_cuda:
        return q.device.type in ("cpu", "meta")
    return q.dtype != torch.float64 and not (q.dtype == torch.bfloat16 and hardware.predates_ampere(q.device))


def _fusable(x: Tensor) -> Tensor:
    """The fused kernels need a unit stride along the head and, on a GPU, rows that start on 16 bytes."""
    if x.is_cuda and x.shape[3] % 8:
        x = F.pad(x, (0, -x.shape[3] % 8))
    misaligned = x.is_cuda and (
        any(stride % 8 for stride in x.stride()[:3]) or (not torch.compiler.is_compiling() and x.data_ptr() % 16)
    )
    return x.clone(memory_format=torch.contiguous_format) if x.stride(3) != 1 or misaligned else x
