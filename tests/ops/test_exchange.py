from functools import partial

import pytest
import torch

import fusedops
from tests.harness import (
    check,
    each_backend,
    each_dtype,
    each_layout,
    needs_gpu,
    needs_kernels,
    random,
    stride_zero_like,
    strided_like,
)
from tests.ops import exact


def inputs(shape, dtype=torch.float32, layout=torch.contiguous_format):
    batch, channels, height, width = shape
    gates = [random(batch, 2, channels, dtype=dtype).sigmoid(), random(batch, 2, height, width, dtype=dtype).sigmoid()]
    return [*(random(*shape, dtype=dtype, layout=layout) for _ in range(2)), *gates]


def run(tensors, backend="triton", combine="product", **options):
    ours, reference = (partial(module.gated_exchange, combine=combine) for module in (fusedops, exact))
    return check(
        ours, reference, tensors, backend, ("exchange_forward", "exchange_backward", "sum_partials"), **options
    )


@each_backend
@each_dtype
@each_layout
@pytest.mark.parametrize("combine", ["product", "mean"])
@pytest.mark.parametrize("shape", [(2, 70, 9, 11), (1, 1, 1, 1)], ids=["several tiles", "one element"])
def test_values_and_gradients(backend, dtype, layout, combine, shape):
    outputs = run(inputs(shape, dtype, layout), backend, combine)[:2]
    assert all(out.is_contiguous(memory_format=layout) for out in outputs)


@each_backend
def test_each_result_keeps_its_own_input_layout(backend):
    a, b, *gates = inputs((2, 16, 4, 8))
    out_a, out_b, *_ = run([a, b.contiguous(memory_format=torch.channels_last), *gates], backend)
    assert out_a.is_contiguous() and out_b.is_contiguous(memory_format=torch.channels_last)


@needs_kernels
@pytest.mark.parametrize("make_grad", [strided_like, stride_zero_like])
def test_awkward_strides(make_grad):
    run([strided_like(x) for x in inputs((2, 5, 3, 7))], make_grad=make_grad, check_addresses=True)


@needs_kernels
def test_zero_gates_still_get_gradients():
    a, b, channel_gates, spatial_gates = inputs((1, 4, 3, 5))
    out_a, _, _, _, grad_channel_gates, _ = run([a, b, 0 * channel_gates, spatial_gates])
    assert torch.equal(out_a, a) and grad_channel_gates.abs().min() > 0


@needs_gpu
@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(16, 64, 80, 104), (16, 512, 10, 13)])
def test_detector_sizes(dtype, layout, shape):
    run(inputs(shape, dtype, layout))
