"""The hybrid pooling in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.backend import is_exporting


def hybrid_pool(x: Tensor, mix: Tensor) -> Tensor:
    if x.device.type == "cpu" and not is_exporting():
        # The CPU's pools are vectorised only across channels, and several times faster there.
        x = x.contiguous(memory_format=torch.channels_last)
    mix = mix.reshape(-1, 1, 1)
    return mix.to(x.dtype) * F.avg_pool2d(x, 3, 1, 1) + (1 - mix).to(x.dtype) * F.max_pool2d(x, 3, 1, 1)
