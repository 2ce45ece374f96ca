"""A small instance of each block, and inputs for it."""

import pytest
import torch

from fusedops import nn
from tests.harness import DEVICE, as_tuple, random

CHANNELS = 16

BLOCKS = {
    "EFEM": lambda: nn.EFEM(CHANNELS),
    "EFEM dense": lambda: nn.EFEM(CHANNELS, True),
    "MSFFM": lambda: nn.MSFFM(CHANNELS, (1, 2)),
    "CMFFM": lambda: nn.CMFFM(CHANNELS, 1, 2),
    "CMFFM pooled": lambda: nn.CMFFM(CHANNELS, kv_stride=2),
    "CMFFM context": lambda: nn.CMFFM(CHANNELS, 2, 1, "context"),
    "MAGE": lambda: nn.MAGE(CHANNELS),
    "MAGE mean": lambda: nn.MAGE(CHANNELS, 2, "mean"),
    "BiTE": lambda: nn.BiTE(CHANNELS),
    "BiTE gated": lambda: nn.BiTE(CHANNELS, 2, True),
    "BiTE pooled": lambda: nn.BiTE(CHANNELS, 1, True, 4),
    "CSSA": lambda: nn.CSSA(CHANNELS),
    "GAFF": lambda: nn.GAFF(CHANNELS),
    "CFT": lambda: nn.CFT(CHANNELS, 2, 1, 2),
    "ICAFusion": lambda: nn.ICAFusion(CHANNELS, 2, 2),
}
WITH_KERNELS = [name for name in BLOCKS if name not in ("CSSA", "GAFF", "CFT", "ICAFusion")]  # and with a plain form
ONE_OF_EACH = ["EFEM", "MSFFM", "CMFFM", "MAGE", "BiTE gated"]

each_block = pytest.mark.parametrize("name", BLOCKS)
each_fused_block = pytest.mark.parametrize("name", ONE_OF_EACH)


def build(name, size=(3, 6), batch=2, layout=torch.contiguous_format, device=DEVICE):
    block = BLOCKS[name]().to(device)
    count = 1 if isinstance(block, (nn.EFEM, nn.MSFFM)) else 2
    return block, [random(batch, CHANNELS, *size, layout=layout).to(device) for _ in range(count)]


def loss_of(outputs):
    """A weighted sum, since BatchNorm makes the plain sum's gradient vanish."""
    total = 0
    for out in as_tuple(outputs):
        weights = torch.arange(out.numel(), device=out.device).reshape(out.shape).sin()
        total = total + (out * weights).sum()
    return total


def step(block, maps, call=None):
    """The outputs, then the gradients of the maps and of every parameter that trains."""
    leaves = [x.detach().requires_grad_() for x in maps]
    outputs = as_tuple((block if call is None else call)(*leaves))
    trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
    return [*outputs, *torch.autograd.grad(loss_of(outputs), [*leaves, *trained])]


def assert_all_close(found, expected, tolerance):
    """Relative to each tensor's size. A gradient that cancels to zero is measured against the outputs' instead."""
    floor = expected[0].double().norm()
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        error = (ours.double() - theirs.double()).norm()
        assert error <= tolerance * max(theirs.double().norm(), floor), f"result {index}"
