"""One small call of each public op from the table, with every tensor argument in use."""

import pytest
import torch

from fusedops import cases
from tests.harness import DEVICE

ENTRIES = {
    "hybrid_pool": "hybrid_pool_diff_conv (biased)",
    "dense_pool": "hybrid_pool_diff_conv (dense)",
    "dynamic_conv": "dynamic_dilated_conv (given kernel)",
    "pooled_conv": "dynamic_dilated_conv",
    "exchange": "gated_exchange",
    "attention": f"{cases.ATTENTION} (packed)",
    "batch_norm": "batch_norm_act (residual)",
    "frozen_norm": "batch_norm_act (residual)",
}
# One dilation spares the interpreter two thirds of the taps.
OPTIONS = {"pooled_conv": {"dilations": (1,), "scale": 0.1}, "frozen_norm": {"training": False}}


def _call(name):
    call, options = cases.OPS[ENTRIES[name]].call, OPTIONS.get(name, {})
    return lambda *inputs: call(*inputs, **options)


OPS = {name: _call(name) for name in ENTRIES}

each_op = pytest.mark.parametrize("name", OPS)


def inputs_of(name, batch=2, height=3, width=6, layout=torch.contiguous_format):
    shape = (batch, height, 2, 8) if name == "attention" else (batch, 4, height, width)
    layout = "channels_last" if layout == torch.channels_last else "contiguous"
    setting = cases.Setting(shape, torch.float32, layout, DEVICE.type)
    return [x.detach() for x in cases.OPS[ENTRIES[name]].inputs(setting)]
