"""The gated exchange in PyTorch."""

import torch
from torch import Tensor

from fusedops.runtime.layout import is_channels_last


def gated_exchange(a: Tensor, b: Tensor, channel_gates: Tensor, spatial_gates: Tensor, mean: bool) -> list[Tensor]:
    # In float16 the gates' gradients, sums over a plane, would overflow before they reach float32 gates.
    dtype = torch.promote_types(channel_gates.dtype, spatial_gates.dtype) if a.dtype == torch.float16 else a.dtype
    outputs = []
    for index, (own, other) in enumerate(((a, b), (b, a))):
        by_channel, by_pixel = channel_gates[:, index].to(dtype), spatial_gates[:, index].to(dtype)
        # Built in the maps' own layout, so that the product with them reads both in order.
        if is_channels_last(own):
            gate = _combined(by_channel[:, None, None], by_pixel[..., None], mean).permute(0, 3, 1, 2)
        else:
            gate = _combined(by_channel[..., None, None], by_pixel[:, None], mean)
        outputs.append((own + gate * other).to(a.dtype))
    return outputs


def _combined(by_channel: Tensor, by_pixel: Tensor, mean: bool) -> Tensor:
    return by_channel / 2 + by_pixel / 2 if mean else by_channel * by_pixel
