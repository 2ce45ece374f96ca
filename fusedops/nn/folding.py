"""Batch norms folded into the convolutions before them, for inference."""

import copy
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from fusedops.nn.cmffm import CMFFM
from fusedops.nn.gaff import GAFF
from fusedops.nn.sequential import Sequential
from fusedops.runtime.layers import is_pointwise, is_stock

Model = TypeVar("Model", bound=nn.Module)
Pairs = Callable[[nn.Module], Iterable[tuple[str, str]]]


def folded(model: Model, pairs: Pairs = lambda module: ()) -> Model:
    """A frozen copy in eval mode, whose convolutions do the work of the batch norms after them.

    It folds within each `Sequential`, PyTorch's or ours, and within the blocks. A folded norm becomes an `Identity`.
    A layer that is hooked or subclassed stays as it is, and the copy calls the same forward hooks.

    Args:
        pairs: for any other module, the names of each child convolution and of the norm that alone reads its result.
    """
    model = copy.deepcopy(model, {id(hook): hook for hook in _outside_hooks(model)}).eval()
    for module in list(model.modules()):
        for conv, norm in (*_own_pairs(module), *pairs(module)):
            if _can_fold(getattr(module, conv), getattr(module, norm)):
                setattr(module, conv, fused(getattr(module, conv), getattr(module, norm)))
                setattr(module, norm, nn.Identity())
        if type(module) is CMFFM:
            _fold_last_norm(module)
    return model.eval().requires_grad_(False)


def _outside_hooks(model: nn.Module) -> list[Any]:
    """A copied hook would report to a copy of its owner."""
    modules = list(model.modules())
    hooks = [
        hook for module in modules for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]
    return [hook for hook in hooks if not any(getattr(hook, "__self__", None) is module for module in modules)]


def _own_pairs(module: nn.Module) -> Iterable[tuple[str, str]]:
    if type(module).forward in (nn.Sequential.forward, Sequential.forward) and "forward" not in module.__dict__:
        return list(pairwise(module._modules))
    return {CMFFM: [("expand", "expand_norm")], GAFF: [("merge", "norm")]}.get(type(module), [])


def _can_fold(conv: Any, norm: Any) -> bool:
    stock = is_stock(nn.Conv2d, conv) and (is_stock(nn.BatchNorm2d, norm) or is_stock(nn.SyncBatchNorm, norm))
    return stock and norm.running_mean is not None


def fused(conv: Any, norm: Any) -> Any:
    """norm(conv(x)) in eval mode as a new convolution. A 16-bit model's weights are rounded once."""
    return fuse_conv_bn_eval(conv, copy.deepcopy(norm).to(torch.promote_types(conv.weight.dtype, torch.float32)))


def _fold_last_norm(block: Any) -> None:
    """With no ReLU between, norm(shortcut + expand) scales both and shifts one."""
    linear = not block.printed_eq19 and is_stock(nn.Identity, block.expand_norm)
    if linear and _can_fold(block.expand, block.norm) and is_pointwise(block.shortcut, biased=False):
        block.expand, block.shortcut = fused(block.expand, block.norm), fused(block.shortcut, block.norm)
        block.shortcut.bias, block.norm = None, nn.Identity()
