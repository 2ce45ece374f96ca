"""Batch norm fused with the activation and the residual after it."""

from torch import Tensor

from fusedops.batch_norm import tails, torch_form
from fusedops.runtime import arguments
from fusedops.runtime.backend import runs_kernels


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """activation(F.batch_norm(x, ...)) + residual, in the layout of x.

    Args:
        x, residual: (B, C, H, W).
        running_mean, running_var: (C,). Training updates them in place, and may leave both out.
        weight, bias: (C,).
        activation: "silu", "relu" or None.
    """
    x = arguments.activation("x", x)
    norm = tails.checked(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if residual is not None:
        residual = arguments.partner("residual", residual, x, x.shape)
    arguments.choice("activation", activation, ("silu", "relu", None))
    if runs_kernels("batch_norm_act", x):
        return tails.finish(tails.measured(x, norm, activation)._replace(residual=residual))
    return torch_form.norm_act(x, *norm, activation, residual)
