"""One small call of each op, with every tensor argument in use."""

import pytest
import torch

import fusedops
from tests.harness import random


def attend(a, b, residual, gate):
    return fusedops.bidirectional_cross_attention(
        a.unbind(2), b.unbind(2), residuals=(residual, None), gates=(gate, gate)
    )


def convolve(x, kernel):
    return fusedops.dynamic_dilated_conv(x, kernel, dilations=(1, 2))


def convolve_with_itself(x):
    return fusedops.dynamic_dilated_conv(x, dilations=(1,), scale=0.1)


def normalise(x, weight, bias, residual, training=True):
    running = [torch.full(weight.shape, value, device=x.device) for value in (0.2, 1.5)]
    return fusedops.batch_norm_act(x, *running, weight, bias, training, residual=residual)


def normalise_frozen(x, weight, bias, residual):
    return normalise(x, weight, bias, residual, training=False)


OPS = {
    "hybrid_pool": fusedops.hybrid_pool_diff_conv,
    "dense_pool": fusedops.hybrid_pool_diff_conv,
    "dynamic_conv": convolve,
    "pooled_conv": convolve_with_itself,
    "exchange": fusedops.gated_exchange,
    "attention": attend,
    "batch_norm": normalise,
    "frozen_norm": normalise_frozen,
}

each_op = pytest.mark.parametrize("name", OPS)


def inputs_of(name, batch=2, height=3, width=6, layout=torch.contiguous_format):
    a, b = (random(batch, 4, height, width, layout=layout) for _ in range(2))
    return {
        "hybrid_pool": [a, b, random(4).sigmoid(), random(4, 1, 3, 3), random(4)],
        "dense_pool": [a, b, random().sigmoid(), random(4, 4, 3, 3), random(4)],
        "dynamic_conv": [a, random(batch, 4, 3, 3)],
        "pooled_conv": [a],
        "exchange": [a, b, random(batch, 2, 4).sigmoid(), random(batch, 2, height, width).sigmoid()],
        "batch_norm": [a, random(4), random(4), b],
        "frozen_norm": [a, random(4), random(4), b],
        "attention": [
            random(batch, height, 3, 2, 8),
            random(batch, width, 3, 2, 8),
            random(batch, height, 2, 8),
            random(2, 8),
        ],
    }[name]
