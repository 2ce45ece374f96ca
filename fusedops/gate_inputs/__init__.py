"""All that MAGE reads from its two maps to make its gates, without concatenating them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.gate_inputs.autograd import GateInputs, pixel_head
from fusedops.runtime.backend import is_exporting, runs_kernels
from fusedops.runtime.layers import is_pointwise


def gate_inputs(a: Tensor, b: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns (a, b, summary, second(relu(first(a ‖ b)))), where the (B, 4C) summary is a ‖ b's mean, then its max.

    Use the a and b that come back: the kernels add all three gradients of each map as they compute them.
    The max's gradient goes to the first of tied pixels.
    """
    if is_pointwise(first, biased=True) and is_pointwise(second, biased=True) and runs_kernels("gate_inputs", a):
        assert second.bias is not None
        a, b, summary, hidden = GateInputs.apply(a, b, first.weight.flatten(1).to(a.dtype))
        logits = pixel_head(hidden, first.bias, second.weight.flatten(1))[0] + second.bias[:, None, None]
        return a, b, summary, logits.to(a.dtype)
    summary = torch.cat([a.mean((2, 3)), b.mean((2, 3)), _plane_max(a), _plane_max(b)], dim=1)
    return a, b, summary, second(F.relu(first(torch.cat([a, b], dim=1))))


def _plane_max(x: Tensor) -> Tensor:
    if is_exporting():
        return x.amax((2, 3))
    # The CPU's pooling is vectorised in both layouts, but a GPU's has no deterministic backward.
    return F.adaptive_max_pool2d(x, 1).flatten(1) if x.device.type == "cpu" else x.flatten(2).max(2).values
