"""One buffer for a quantity that every weight has, so that one call serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flat_zeros(weights: Sequence[Tensor]) -> Tensor:
    return weights[0].new_zeros(sum(weight.numel() for weight in weights))


def views_of(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Each weight's part, with its shape and its layout: the `_foreach` ops are fast only between equal strides."""
    return [
        part.view(weight.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        if weight.ndim == 4 and weight.is_contiguous(memory_format=torch.channels_last)
        else part.view(weight.shape)
        for part, weight in zip(flat.split([weight.numel() for weight in weights]), weights)
    ]
