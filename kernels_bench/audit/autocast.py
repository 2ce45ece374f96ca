"""CUDA's autocast for meta tensors, which PyTorch leaves uncast."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fusedops.runtime import arguments

# What the detectors call of CUDA's two lists. A test holds this to the real autocast, on fake CUDA tensors.
_NARROWED = {"conv2d", "linear", "matmul", "__matmul__", "bmm", "baddbmm", "addmm", "scaled_dot_product_attention"}
_WIDENED = {"layer_norm", "group_norm", "softmax", "sum", "exp", "interpolate"}


def _dtype_for(x: Tensor) -> torch.dtype:
    """The CPU's switch stands for the meta device's, so `without_autocast` turns this off too."""
    casts = torch.is_autocast_enabled("cpu") and x.dtype in arguments.FLOAT_DTYPES[:3]
    return torch.get_autocast_dtype("cpu") if casts else x.dtype


class _Casts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NARROWED:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(_dtype_for(x)), (args, kwargs))
        elif name in _WIDENED and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def autocast(dtype: torch.dtype) -> Iterator[None]:
    """float32 means none, as for the trainer."""
    switch = torch.autocast("cpu", dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2)
    with switch, _Casts(), mock.patch.object(arguments, "autocast_dtype", _dtype_for):
        yield
