"""Registers launchers as `torch.ops.fusedops.*`, so that torch.compile and dispatch modes see them."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fusedops.runtime import first_use, verdicts

_library = torch.library.Library("fusedops", "DEF")


def kernel_op(parameters: str, launcher: str, returns: str = "Tensor[]") -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that allocates an op's outputs into the op; the function itself serves as the fake.

    `launcher` names the "module:function" that fills them, given the outputs and then the op's arguments.
    It is imported on first use, so that fusedops imports without Triton. The outputs are a list, with None for
    any that the caller doesn't need; the op returns the others. torch.compile takes an op that changes an argument only
    if `returns` spells its tensors out.
    """

    def register(allocate: Callable[..., Sequence[Tensor | None]]) -> Any:
        name = allocate.__name__

        @functools.cache
        def load_launcher() -> Callable[..., None]:
            module, function = launcher.split(":")
            return getattr(importlib.import_module(module), function)

        def fake(*args: Any) -> list[Tensor]:
            _tag_compiled_graphs()
            return [output for output in allocate(*args) if output is not None]

        def run(*args: Any) -> list[Tensor]:
            outputs = allocate(*args)
            wanted = [output for output in outputs if output is not None]
            try:
                load_launcher()(outputs, *args)
            except Exception as error:
                first_use.withdraw(first_use.op_in(launcher), tree_leaves(args), error)
                raise
            return wanted

        _library.define(f"{name}({parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fusedops::{name}", fake, lib=_library)
        return getattr(torch.ops.fusedops, name).default

    return register


def _tag_compiled_graphs() -> None:
    """torch.compile's disk cache knows an op by name alone, and would reuse another release's strides and backward."""
    config, tag = importlib.import_module("torch.compiler.config"), f" fusedops {verdicts.source_digest()}"
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag  # type: ignore[attr-defined]


def differentiate(op: Any, function: type[torch.autograd.Function]) -> None:
    """Make `op` differentiable through `function`, which takes the same arguments, returns a tuple and may call it."""

    def dispatch(*args: Any) -> list[Tensor]:
        if needs_backward(args):
            return list(function.apply(*args))
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    _library.impl(op, dispatch, "Autograd")


def needs_backward(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def gradients(op: Any, needs: Sequence[bool], *args: Any) -> list[Tensor | None]:
    """Run a backward op, whose last argument is `needs`, and put None where a gradient wasn't needed."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            'The fusedops kernels have no double backward. Run the forward pass under use_backend("torch").'
        )
    computed = op(*args, list(needs))
    return [computed[sum(needs[:index])] if need else None for index, need in enumerate(needs)]


def empty_gradient(x: Tensor | None, needed: bool) -> Tensor | None:
    """A contiguous buffer for the gradient of a weight or gate."""
    return x.new_empty(x.shape) if needed and x is not None else None
