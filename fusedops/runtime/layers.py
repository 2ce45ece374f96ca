"""What the fused paths need in order to stand in for a block's layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_stock(kind: type[nn.Module], *layers: nn.Module) -> bool:
    """Whether a kernel may do these layers' work. One that a host has swapped, wrapped or hooked must be called."""
    return all(
        type(layer) is kind and not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
        for layer in layers
    )


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on (B, N, C), which also reads the tokens of a contiguous map in place."""
    if tokens.stride(2) == 1:
        return F.linear(tokens, weight, bias)
    weights = weight.T.expand(tokens.shape[0], -1, -1)
    return torch.bmm(tokens, weights) if bias is None else torch.baddbmm(bias, tokens, weights)


def weight_gradient(grad: Tensor, tokens: Tensor) -> Tensor:
    """The gradient of `linear`'s weight."""
    if tokens.stride(2) == 1 and grad.stride(2) == 1:
        return grad.flatten(0, 1).T @ tokens.flatten(0, 1)
    return torch.bmm(grad.mT, tokens).sum(0)
