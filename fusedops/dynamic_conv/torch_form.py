"""The dynamic dilated convolution in PyTorch: every plane of the batch is one group of a depthwise convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.dynamic_conv.taps import POOLED_SIZE, merged_taps
from fusedops.runtime.backend import is_exporting
from fusedops.runtime.precision import uncast_matmul, without_autocast


def dynamic_dilated_conv(x: Tensor, kernel: Tensor | None, dilations: list[int], scale: float) -> Tensor:
    if is_exporting():
        return _sum_of_shifts(x, (pool(x) if kernel is None else kernel).to(x.dtype) * scale, dilations)
    # The kernel's gradient sums over a whole plane and overflows float16; bfloat16 would round each branch.
    wide = x.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format).contiguous()
    with without_autocast(x):
        kernel = pool(wide) if kernel is None else kernel.to(wide.dtype)
        planes, kernels = wide.flatten(0, 1)[None], (kernel * scale).flatten(0, 1)[:, None]
        convolve = _ForwardConvolutionsOnly.apply if x.device.type == "cpu" else _convolve
        return convolve(planes, kernels, dilations).reshape(x.shape).to(x.dtype)


def pool(x: Tensor) -> Tensor:
    """`adaptive_avg_pool2d(x, 5)` as matrix products, which are deterministic and export at any size."""
    matmul = torch.matmul if is_exporting() else uncast_matmul
    return matmul(_bin_weights(x.shape[2], x), matmul(x, _bin_weights(x.shape[3], x).T))


def _bin_weights(length: int, like: Tensor) -> Tensor:
    """(5, length): bin i spans floor(i * length / 5) up to ceil((i + 1) * length / 5)."""
    edge = torch.arange(POOLED_SIZE, device=like.device)[:, None] * length
    position = torch.arange(length, device=like.device) * POOLED_SIZE
    inside = ((position + POOLED_SIZE > edge) & (position < edge + length)).to(like.dtype)
    return inside / inside.sum(1, keepdim=True)


def _padded(planes: Tensor, kernels: Tensor, dilation: int) -> Tensor:
    return F.pad(planes, [kernels.shape[-1] // 2 * dilation] * 4)


def _convolve(planes: Tensor, kernels: Tensor, dilations: list[int]) -> Tensor:
    # Padded by hand: oneDNN leaves its fast path when the convolution's own padding is wide.
    first, *others = (
        F.conv2d(_padded(planes, kernels, d), kernels, dilation=d, groups=len(kernels)) for d in dilations
    )
    return sum(others, first)


class _ForwardConvolutionsOnly(torch.autograd.Function):
    """`_convolve` with both gradients as forward convolutions, since the CPU has no fast dilated depthwise backward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(planes: Tensor, kernels: Tensor, dilations: list[int]) -> Tensor:
        return _convolve(planes, kernels, dilations)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        planes, kernels, ctx.dilations = inputs
        ctx.save_for_backward(planes, kernels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        planes, kernels = ctx.saved_tensors
        grad = grad.contiguous()
        grad_planes = grad_kernels = None
        with without_autocast(grad):
            if ctx.needs_input_grad[0]:
                grad_planes = _convolve(grad, kernels.flip(2, 3), ctx.dilations)
            if ctx.needs_input_grad[1]:
                filters = grad.transpose(0, 1)
                first, *others = (
                    F.conv2d(_padded(planes, kernels, d), filters, stride=d, groups=len(kernels)) for d in ctx.dilations
                )
                grad_kernels = sum(others, first).transpose(0, 1)
        return grad_planes, grad_kernels, None


def _sum_of_shifts(x: Tensor, kernel: Tensor, dilations: list[int]) -> Tensor:
    """Slices, products and sums only: runtimes need a convolution's weights and group count to be constants."""
    size = int(kernel.shape[-1])
    reach = size // 2 * max(dilations)
    entries = kernel.flatten(2)[..., None].split(1, dim=2)
    padded = F.pad(x, [reach] * 4)
    taps = merged_taps(size, dilations)
    rows = []
    for down in sorted({offset[0] for offset in taps}):
        shifted = padded[:, :, reach + down : down - reach or None]
        terms = [
            shifted[..., reach + right : right - reach or None] * sum([entries[i] for i in others], entries[first])
            for (row, right), (first, *others) in taps.items()
            if row == down
        ]
        rows.append(sum(terms[1:], terms[0]))
    return sum(rows[1:], rows[0])
