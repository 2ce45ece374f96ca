"""Counts a forward and backward pass on meta tensors: launches, bytes moved, and bytes kept in between."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernels_bench.audit.offline import Launch, recording
from kernels_bench.cases import as_tuple

aten = torch.ops.aten

# These take a tensor only for its shape.
_FACTORIES = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_full)
_FREE = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view)

# In training these need sums over the whole batch before they can write, so they read their maps twice:
# (how many arguments those are, and where `training` is among the arguments).
_TWO_PASSES = {aten.native_batch_norm: (1, 5), aten.native_batch_norm_backward: (2, 7)}


@dataclass(frozen=True)
class Traffic:
    kernels: list[Launch]
    launches: int
    """Our kernels and PyTorch's calls together."""
    moved: int
    """Bytes of every tensor handed to or returned by a launch, with scratch buffers and batch norm's second read."""
    kept: int
    """Bytes saved for backward, beyond the inputs and parameters."""


def fused_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SDPA as a GPU runs it. On meta tensors the public function would write the scores out."""
    return aten._scaled_dot_product_flash_attention(q, k, v)[0]


class _FusedSdpa(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and not kwargs:
            return fused_sdpa(*args)
        return func(*args, **(kwargs or {}))


def tensor_bytes(tensors: Iterable[Any]) -> int:
    """A broadcast axis is read once."""
    return sum(
        math.prod(size for size, stride in zip(x.shape, x.stride()) if stride) * x.element_size()
        for x in tensors
        if isinstance(x, Tensor)
    )


def _read_again(func: Any, args: Sequence[Any]) -> Sequence[Tensor]:
    if func.overloadpacket not in _TWO_PASSES:
        return ()
    maps, training = _TWO_PASSES[func.overloadpacket]
    return args[:maps] if args[training] else ()


def _bias_pass(func: Any, args: Sequence[Any], result: Any) -> Sequence[Tensor]:
    """PyTorch adds a bias to cuDNN's result in a launch of its own, and sums the gradient in another."""
    if func is aten.convolution.default and args[2] is not None:
        return result, result
    return args[:1] if func is aten.convolution_backward.default and args[-1][2] else ()


def count(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    parameters: Iterable[Tensor] = (),
    architecture: str = "sm_90",
) -> Traffic:
    calls: list[int] = []
    saved: dict[Any, int] = {}
    leaves = [*inputs, *parameters]

    def on_call(func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not func.is_view and func.overloadpacket not in _FREE:
            read = () if func.overloadpacket in _FACTORIES else tree_leaves((args, kwargs))
            calls.append(tensor_bytes([*read, *_read_again(func, args), *tree_leaves(result)]))
            if maps := _bias_pass(func, args, result):
                calls.append(tensor_bytes(maps))

    def on_save(x: Tensor) -> Tensor:
        saved[x.untyped_storage()] = x.untyped_storage().nbytes()
        return x

    with recording(architecture, on_call) as kernels:
        with torch.autograd.graph.saved_tensors_hooks(on_save, lambda x: x), _FusedSdpa():
            outputs = as_tuple(function(*inputs))
        if torch.is_grad_enabled():
            torch.autograd.grad(outputs, leaves, [torch.empty_like(out) for out in outputs])
    given = {leaf.untyped_storage() for leaf in leaves}
    return Traffic(
        kernels,
        launches=len(kernels) + len(calls),
        moved=sum(calls) + sum(tensor_bytes(kernel.tensors) for kernel in kernels),
        kept=sum(size for storage, size in saved.items() if storage not in given),
    )
