"""The hybrid pooling in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.backend import is_exporting
from fusedops.runtime.layout import poolable


def hybrid_pool(x: Tensor, mix: Tensor) -> Tensor:
    if x.device.type == "cpu" and not is_exporting():
        # The CPU's pools are vectorised only across channels, and several times faster there.
        x = x.contiguous(memory_format=torch.channels_last)
    x, mix = poolable(x), mix.reshape(-1, 1, 1)
    return mix.to(x.dtype) * _average(x) + (1 - mix).to(x.dtype) * F.max_pool2d(x, 3, 1, 1)


def _average(x: Tensor) -> Tensor:
    if x.is_cpu or is_exporting():
        return F.avg_pool2d(x, 3, 1, 1)
    # Padded by hand: on a GPU, the pool's own padding gives a channels-last map a wrong gradient (pytorch#188344).
    return F.avg_pool2d(F.pad(x, [1] * 4), 3, 1)
