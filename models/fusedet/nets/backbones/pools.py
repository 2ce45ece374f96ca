"""Keeping other people's layers clear of PyTorch's faults with pools of channels-last maps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fusedops.runtime.layout import in_layout_of, is_channels_last

_POOLS = (F.avg_pool2d, F.adaptive_avg_pool2d, F.max_pool2d, F.max_pool2d_with_indices, torch.max_pool2d)


def _is_faulty(pool: Callable[..., Any], x: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if x.is_mps:  # backward aborts the process, or is wrong (pytorch#175190)
        return True
    # On CUDA, padding makes an average's gradient wrong (pytorch#188344). All devices go round it, to train alike.
    padding = args[3] if len(args) > 3 else kwargs.get("padding", 0)
    return pool is F.avg_pool2d and (padding != 0 if isinstance(padding, int) else any(padding))


class SafePools(TorchFunctionMode):
    """Gives the faulty pools contiguous maps. A mode, since timm's models also pool with plain functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _POOLS or not args:
            return func(*args, **kwargs)
        x = args[0]
        if not (x.requires_grad and x.ndim == 4 and _is_faulty(func, x, args, kwargs)):
            return func(*args, **kwargs)
        # `contiguous` would keep the channels-last strides of a map with one channel or one pixel.
        pooled = func(x.clone(memory_format=torch.contiguous_format), *args[1:], **kwargs)
        return in_layout_of(pooled, x) if isinstance(pooled, torch.Tensor) and is_channels_last(x) else pooled
