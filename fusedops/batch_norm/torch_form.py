"""The PyTorch form of batch norm with its activation and residual."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.runtime.backend import is_exporting
from fusedops.runtime.layout import in_layout_of


def changeable_relu(x: Tensor) -> Tensor:
    """A ReLU whose result may be changed in place: `threshold` keeps its input for backward, and `relu` its result."""
    return F.relu(x) if is_exporting() else F.threshold(x, 0.0, 0.0)


def norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    # PyTorch wants one dtype for all four, and the running statistics can't be cast.
    dtype = torch.promote_types(x.dtype, torch.float32) if running_mean is None else running_mean.dtype
    weight, bias = (None if parameter is None else parameter.to(dtype) for parameter in (weight, bias))
    out = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    if activation is not None:
        out = F.silu(out) if activation == "silu" else changeable_relu(out)
    return in_layout_of(out if residual is None else out + residual, x)
