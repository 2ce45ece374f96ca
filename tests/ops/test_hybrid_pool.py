import pytest
import torch

import fusedops
from tests.harness import (
    DEVICE,
    LAYOUTS,
    check,
    each_backend,
    each_dtype,
    each_layout,
    evaluate,
    launched,
    needs_gpu,
    needs_kernels,
    random,
    stride_zero_like,
    strided_like,
)
from tests.ops import exact


def inputs(shape, dtype=torch.float32, layout=torch.contiguous_format, dense=False, shared_mix=False):
    channels = shape[1]
    maps = [random(*shape, dtype=dtype, layout=layout) for _ in range(2)]
    mix = random(*([] if shared_mix else [channels]), dtype=dtype).sigmoid()
    return [*maps, mix, random(channels, channels if dense else 1, 3, 3, dtype=dtype), random(channels, dtype=dtype)]


def run(tensors, backend="triton", **options):
    kernels = ("hybrid_pool_forward", "hybrid_pool_backward", "sum_partials")
    return check(fusedops.hybrid_pool_diff_conv, exact.hybrid_pool_diff_conv, tensors, backend, kernels, **options)


@each_backend
@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(2, 13, 9, 11), (1, 16, 6, 24)], ids=["odd", "aligned"])
def test_values_and_gradients(backend, dtype, layout, shape):
    out, grad_x, *_ = run(inputs(shape, dtype, layout), backend)
    assert out.is_contiguous(memory_format=layout)


@each_backend
@each_layout
@pytest.mark.parametrize("dense", [False, True])
def test_scalar_mix_without_bias(backend, layout, dense):
    run(inputs((2, 5, 7, 12), layout=layout, dense=dense, shared_mix=True)[:4], backend)


@each_backend
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (2, 2), (4, 1)])
def test_maps_smaller_than_the_stencil(backend, size):
    run(inputs((1, 3, *size)), backend)


@each_backend
@each_layout
@pytest.mark.parametrize(
    "values", [torch.round, torch.zeros_like, lambda x: -1 - x.abs()], ids=["ties", "flat", "negative"]
)
def test_ties_and_borders_follow_max_pool2d(backend, layout, values):
    x, *others = inputs((1, 3, 9, 10), layout=layout)
    run([values(x), *others], backend)


@needs_kernels
def test_nan_and_infinity_follow_max_pool2d():
    x, *others = inputs((1, 4, 9, 10))
    x[0, 0, 3, 3:5] = x[0, 0, 4, 2] = x[0, 0, 0, 0] = x[0, 3, 5, 4] = torch.nan
    x[0, 1, :3, :3] = -torch.inf
    x[0, 2, 5, 5:7] = x[0, 3, 5, 5] = x[0, 3, 4, 4] = torch.inf
    grads = [torch.randn_like(x)]
    with fusedops.use_backend("triton"):
        out, grad_x, *_ = evaluate(fusedops.hybrid_pool_diff_conv, [x, *others], grads)
    on_cpu = [tensor.cpu() for tensor in (x, *others)]
    expected_out, expected_grad, *_ = evaluate(exact.hybrid_pool_diff_conv, on_cpu, grads)
    torch.testing.assert_close(out.cpu(), expected_out, equal_nan=True)
    torch.testing.assert_close(grad_x.cpu(), expected_grad)


@needs_kernels
@pytest.mark.parametrize("make_grad", [strided_like, stride_zero_like])
def test_awkward_strides(make_grad):
    x, base, mix, weight, bias = inputs((2, 3, 6, 8))
    tensors = [
        strided_like(x),
        base[:1, :, :1].expand_as(x),
        strided_like(mix),
        strided_like(weight),
        strided_like(bias),
    ]
    run(tensors, make_grad=make_grad, check_addresses=True)


@each_backend
@each_layout
def test_result_takes_the_layout_of_x(backend, layout):
    x, base, *parameters = inputs((1, 4, 5, 8), layout=layout)
    other = base.contiguous(memory_format=LAYOUTS[layout == LAYOUTS[0]])
    assert run([x, other, *parameters], backend)[0].is_contiguous(memory_format=layout)


@needs_kernels
def test_bfloat16_with_float32_parameters():
    x, base, *parameters = inputs((1, 4, 6, 8))
    run([x.bfloat16(), base.bfloat16(), *(p.bfloat16().float() for p in parameters)])


@needs_kernels
def test_three_launches_and_nothing_else():
    with fusedops.use_backend("triton"), launched() as names:
        evaluate(fusedops.hybrid_pool_diff_conv, inputs((3, 2, 4, 4)), [torch.ones(3, 2, 4, 4, device=DEVICE)])
    assert names == ["hybrid_pool_forward", "hybrid_pool_backward", "sum_partials"]


@needs_gpu
@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(16, 256, 80, 80), (16, 1024, 20, 20), (2, 64, 61, 45)])
def test_detector_sizes(dtype, layout, shape):
    run(inputs(shape, dtype, layout))
