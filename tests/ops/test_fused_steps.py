from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusedops.frames.reduce import sum_into
from fusedops.nn import functional
from tests.harness import check, each_backend, each_dtype, each_layout, launched, needs_kernels, random, strided_like

ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu}


@each_backend
@each_dtype
@each_layout
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_depthwise_conv3x3(backend, dtype, layout, activation):
    def reference(x, weight, bias):
        return ACTIVATIONS[activation](F.conv2d(x, weight, bias, padding=1, groups=16))

    tensors = [
        random(1, 16, 9, 10, dtype=dtype, layout=layout),
        random(16, 1, 3, 3, dtype=dtype),
        random(16, dtype=dtype),
    ]
    ours = partial(functional.depthwise_conv3x3, activation=activation)
    check(ours, reference, tensors, backend, ("depthwise_forward", "depthwise_backward"), check_addresses=True)


@each_backend
@each_dtype
@each_layout
def test_sigmoid_gate(backend, dtype, layout):
    tensors = [random(2, 70, 5, 9, dtype=dtype, layout=layout), 30 * strided_like(random(2, 70, 5, 9, dtype=dtype))]
    kernels = ("sigmoid_gate_forward", "sigmoid_gate_backward")
    check(functional.sigmoid_gate, lambda x, z: x * (1 + z.sigmoid()), tensors, backend, kernels, check_addresses=True)


@each_backend
@each_dtype
@pytest.mark.parametrize("channels", [20, 256])
def test_add_layer_norm(backend, dtype, channels):
    def reference(x, residual, weight, bias):
        return F.layer_norm(x + residual, (channels,), weight, bias, 1e-3)

    shapes = [(2, channels, 19), (2, 19, channels), (channels,), (channels,)]
    x, *others = (random(*shape, dtype=dtype) for shape in shapes)
    kernels = ("add_layer_norm_forward", "add_layer_norm_backward")
    check(
        partial(functional.add_layer_norm, eps=1e-3), reference, [x.mT, *others], backend, kernels, check_addresses=True
    )


@needs_kernels
def test_partial_sums_of_several_shapes_share_a_launch():
    sources = [random(3, 50, 7, 2).permute(0, 3, 1, 2), random(2500), random(4, 300), random(5, 300).T]
    targets = [random(2, 1, 7), random(), random(300), random(1, 5)]
    with launched(check_addresses=True) as names:
        sum_into(*zip(sources, targets))
    assert names == ["sum_partials"]
    for source, target in zip(sources, targets):
        torch.testing.assert_close(target, source.double().sum_to_size(target.shape).float(), atol=2e-5, rtol=1e-6)
