"""Stock layers in a row, with the kernels standing in for those that they can."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops import depthwise
from fusedops.batch_norm import tails
from fusedops.batch_norm.tails import Bias, Tail
from fusedops.batch_norm.torch_form import changeable_relu
from fusedops.runtime.backend import get_backend, is_exporting, runs_kernels, wants_kernels
from fusedops.runtime.layers import is_pointwise, is_stock
from fusedops.runtime.registry import needs_backward
from fusedops.sigmoid_gate import sigmoid_gate


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, with the same children and keys, that runs them through `sequential`."""

    def forward(self, input: Any) -> Any:
        return sequential(self, input)


class Branch(NamedTuple):
    """The arguments of a `sequential` that is still to be run."""

    layers: Iterable[Any]
    x: Tensor
    residual: Tensor | None = None


def sequential(layers: Iterable[Any], x: Any, residual: Tensor | None = None, *, changeable: bool = False) -> Any:
    """The layers applied to x in turn, plus `residual`.

    The kernels run a `BatchNorm2d` with the SiLU, ReLU or residual after it, and a depthwise 3x3 with the ReLUs
    beside it. In inference, they take a convolution's bias as they would a norm. All other layers are called, and so
    is one that is hooked or subclassed.

    Args:
        changeable: the result may be changed in place, even if the last layer keeps its own for backward.
    """
    protect = changeable and residual is None and torch.is_grad_enabled() and not is_exporting()
    return tails.finish(_plus(_open_ended(layers, x, residual is not None, protect), residual))


def concatenated(*branches: Branch) -> Tensor:
    """The branches' results side by side along the channels. One that ends in a norm writes straight into its place.

    Those last steps run at the end, so no branch may change another's input or residual in place.
    """
    return tails.join([_plus(_open_ended(layers, x, True), residual) for layers, x, residual in branches])


def gated(layers: Iterable[Any], x: Tensor, target: Tensor) -> Tensor:
    """target + target * sigmoid(the layers applied to x). A last norm's result is neither written nor kept."""
    end = _open_ended(layers, x, True)
    if isinstance(end, Tail) and end.activation == "none" and _is_like(target, end.x):
        return tails.finish(end._replace(residual=target, activation="gate"))
    return sigmoid_gate(target, tails.finish(end))


def forked(chains: Sequence[Any], x: Tensor) -> list[Branch]:
    """A branch for each chain on x. Their first 1x1s run as one, which reads x once and gives it one gradient."""
    opened = [unpacked(chain) for chain in chains]
    convs = [layers[0] for layers in opened]
    normed = all(is_pointwise(conv, biased=False) and _norm_at(layers, 1) for conv, layers in zip(convs, opened))
    folded = all(is_pointwise(conv, biased=True) and _can_part_bias(conv, x) for conv in convs)
    if not ((normed or folded) and _is_map(x) and runs_kernels("batch_norm_act", x)):
        return [Branch([chain], x) for chain in chains]
    parts = F.conv2d(x, torch.cat([conv.weight for conv in convs])).split([len(conv.weight) for conv in convs], dim=1)
    return [Branch([Bias(conv.bias)] * folded + rest, part) for (conv, *rest), part in zip(opened, parts)]


def unpacked(layer: Any) -> list[Any]:
    """A stock Sequential's layers, down to the very last one, so that they can fuse with what follows."""
    if not (is_stock(Sequential, layer) or is_stock(nn.Sequential, layer)) or len(layer) == 0:
        return [layer]
    *before, last = layer
    return before + unpacked(last)


def _open_ended(layers: Iterable[Any], x: Any, followed: bool, protect: bool = False) -> Any:
    """The result, or a `Tail` that gives it. A norm is left to PyTorch unless something follows to fuse it with."""
    if not protect and isinstance(x, Tensor) and not wants_kernels(get_backend(), x):  # spares a CPU the search
        for layer in layers:
            x = layer(x)
        return x
    rest, given = list(layers), x
    if rest and (followed or protect):
        rest = rest[:-1] + unpacked(rest[-1])
    rest = [layer for layer in rest if not is_stock(nn.Identity, layer)]
    while rest:
        activation = _activation_at(rest, 1)
        fusable = _is_map(x) and (activation is not None or (followed and len(rest) == 1))
        if fusable and tails.stands_in_for(rest[0], x):
            tail, rest = tails.tail_of(rest[0], x, activation), rest[2 if activation else 1 :]
            if not rest:
                return tail
            x = tails.finish(tail)
        elif (place := _depthwise_place(rest, x, x is given)) is not None:
            conv, activation = rest[place], "relu" if _activation_at(rest, place + 1) == "relu" else None
            x = depthwise.rectify_and_convolve(x, conv.weight, conv.bias, place == 1, activation)
            rest = rest[place + (2 if activation else 1) :]
        elif fusable and _can_part_bias(rest[0], x):
            x, rest = rest[0]._conv_forward(x, rest[0].weight, None), [Bias(rest[0].bias), *rest[1:]]
        elif protect and len(rest) == 1 and is_stock(nn.ReLU, rest[0]):
            return changeable_relu(x)
        else:
            x, rest = rest[0](x), rest[1:]
    return x.clone() if protect else x


def _plus(end: Any, residual: Tensor | None) -> Any:
    if residual is None:
        return end
    if isinstance(end, Tail) and _is_like(residual, end.x):
        return end._replace(residual=residual)
    return residual + tails.finish(end)


def _activation_at(layers: list[Any], place: int) -> str | None:
    if place >= len(layers):
        return None
    return "silu" if is_stock(nn.SiLU, layers[place]) else "relu" if is_stock(nn.ReLU, layers[place]) else None


def _norm_at(layers: list[Any], place: int) -> bool:
    return place < len(layers) and is_stock(nn.BatchNorm2d, layers[place])


def _can_part_bias(conv: Any, x: Tensor) -> bool:
    """cuDNN's result gets its bias in a pass of its own. In training, fusing that pass would keep one more map."""
    biased = _is_map(x) and is_stock(nn.Conv2d, conv) and conv.bias is not None
    return biased and not needs_backward((x, conv.weight, conv.bias)) and runs_kernels("batch_norm_act", x)


def _depthwise_place(layers: list[Any], x: Any, is_callers: bool) -> int | None:
    """0, or 1 behind a ReLU. One that changes the caller's own tensor must really do so."""
    rectified = len(layers) > 1 and _activation_at(layers, 0) == "relu" and not (is_callers and layers[0].inplace)
    place = 1 if rectified else 0
    return place if _is_map(x) and depthwise.stands_in_for(layers[place], x) else None


def _is_map(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 4


def _is_like(other: Any, x: Tensor) -> bool:
    """One that would broadcast, promote or fail is left to PyTorch."""
    return isinstance(other, Tensor) and other.shape == x.shape and other.dtype == x.dtype and other.device == x.device
