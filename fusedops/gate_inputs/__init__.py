"""All that MAGE reads from its two maps to make its gates, without concatenating them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gate_inputs.autograd import GateInputs
from fusedops.runtime.backend import is_exporting, runs_kernels


def gate_inputs(a: Tensor, b: Tensor, projection: torch.nn.Conv2d) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (a, b, summary, projection(a ‖ b)), where the (B, 4C) summary is the mean, then the max, of a ‖ b.

    Use the a and b that come back: the kernels add all three gradients of each map as they compute them.
    The max's gradient goes to the first of tied pixels.
    """
    weight, bias = projection.weight, projection.bias
    assert bias is not None
    if runs_kernels("gate_inputs", a):
        return GateInputs.apply(a, b, weight.flatten(1).to(a.dtype), bias.to(a.dtype))
    summary = torch.cat([a.mean((2, 3)), b.mean((2, 3)), _plane_max(a), _plane_max(b)], dim=1)
    from_a, from_b = weight.split(int(a.shape[1]), dim=1)
    return a, b, summary, F.conv2d(a, from_a, bias) + F.conv2d(b, from_b)


def _plane_max(x: Tensor) -> Tensor:
    return x.amax((2, 3)) if is_exporting() else x.flatten(2).max(2).values
