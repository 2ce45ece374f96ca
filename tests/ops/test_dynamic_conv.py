from functools import partial

import pytest
import torch

import fusedops
from fusedops.runtime import launch
from tests.harness import (
    DEVICE,
    ON_GPU,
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

MARCHING = ("dynamic_conv_march", "dynamic_conv_march_taps")
BANDED = ("dynamic_conv_banded", "dynamic_conv_banded_taps")


def run(tensors, backend="triton", kernels=MARCHING, dilations=(1, 2, 4), scale=0.25, **options):
    ours, reference = (
        partial(module.dynamic_dilated_conv, dilations=dilations, scale=scale) for module in (fusedops, exact)
    )
    return check(ours, reference, tensors, backend, kernels, **options)


@each_backend
@each_dtype
@each_layout
def test_pooled_kernel(backend, dtype, layout):
    out, _ = run([random(2, 3, 9, 11, dtype=dtype, layout=layout)], backend, (*MARCHING, "dynamic_conv_pool"))
    assert out.is_contiguous(memory_format=layout)


@needs_kernels
@each_layout
def test_several_programs_and_whole_vectors(layout):
    run([random(1, 48, 5, 16, dtype=torch.float16, layout=layout)])


@each_backend
@pytest.mark.parametrize(("size", "dilations"), [(3, (1,)), (3, (2, 2, 11)), (5, (1, 2, 4)), (7, (1, 3))])
def test_given_kernel(backend, size, dilations):
    run([random(1, 2, 13, 12), random(1, 2, size, size)], backend, dilations=dilations)


@each_backend
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 7)])
def test_maps_smaller_than_the_kernel(backend, size):
    run([random(1, 2, *size)], backend)


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 23, 27), (1, 1, 50, 168)], ids=["odd", "several programs"])
def test_tensor_core_design(dtype, shape):
    run([random(*shape, dtype=dtype) + 0.5], kernels=BANDED, check_addresses=dtype == torch.float16)


@needs_kernels
@pytest.mark.parametrize(("size", "dilations"), [(3, (1, 8)), (7, (2,))])
def test_tensor_core_design_with_a_given_kernel(size, dilations):
    tensors = [random(1, 2, 24, 24, dtype=torch.float16), random(1, 2, size, size, dtype=torch.float16)]
    run(tensors, kernels=BANDED, dilations=dilations)


@needs_kernels
@pytest.mark.parametrize("make_grad", [strided_like, stride_zero_like])
def test_awkward_strides(make_grad):
    tensors = [strided_like(random(2, 2, 6, 7)), random(1, 2, 3, 3).expand(2, -1, -1, -1)]
    run(tensors, dilations=(1, 2), make_grad=make_grad, check_addresses=True)


@each_backend
@each_layout
def test_float16_holds_activations_of_200(backend, layout):
    x = torch.full((1, 2, 24, 24), 200.0, device=DEVICE).half().contiguous(memory_format=layout).requires_grad_()
    with fusedops.use_backend(backend):
        out = fusedops.dynamic_dilated_conv(x, scale=1 / 75)
    out.backward(torch.ones_like(out))
    assert out.max().item() == pytest.approx(40_000, rel=1e-3)
    assert x.grad.isfinite().all()


@needs_kernels
def test_a_reach_past_the_limit_is_refused_by_the_kernels_only():
    x = random(1, 1, 4, 4)
    with fusedops.use_backend("triton"), pytest.raises(RuntimeError, match="at most 64 pixels"):
        fusedops.dynamic_dilated_conv(x, dilations=(40,))
    run([x], "auto", dilations=(40,))


def test_pytorch_form_has_a_double_backward():
    with fusedops.use_backend("torch"):
        assert torch.autograd.gradgradcheck(
            fusedops.dynamic_dilated_conv, torch.randn(1, 1, 4, 6).double().requires_grad_()
        )


@needs_gpu
@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(16, 256, 80, 80), (16, 1024, 20, 20), (2, 64, 61, 45), (1, 64, 200, 160)])
def test_detector_sizes(dtype, layout, shape):
    run([random(*shape, dtype=dtype, layout=layout)], kernels=["dynamic_conv_pool"], scale=1 / 75)


def planes_in_a_lane(x, grad):
    """For each marching launch of a forward and backward pass."""
    found, x = [], x.detach().requires_grad_()
    with pytest.MonkeyPatch.context() as patch, fusedops.use_backend("triton"):
        patch.setattr(
            launch, "interceptor", lambda kernel, programs, args, options: found.append(options.get("PLANES"))
        )
        fusedops.dynamic_dilated_conv(x).backward(grad)
    return [planes for planes in found if planes]


def halves(*shape):
    return random(*shape, dtype=torch.bfloat16, layout=torch.channels_last)


@needs_kernels
def test_channel_pairs():
    run([halves(1, 6, 18, 19)], scale=1 / 75, make_grad=lambda out: halves(*out.shape))


@needs_kernels
@pytest.mark.parametrize("kernels", [[], [(1, 16, 5, 5)]], ids=["pooled", "given"])
def test_channel_pairs_on_flat_maps_where_roundings_add_up(kernels):
    def flat(like):
        return torch.empty_like(like, memory_format=torch.channels_last).copy_(halves(1, 16, 1, 1).abs() + 1)

    tensors = [flat(halves(1, 16, 7, 16)), *(halves(*shape).abs() for shape in kernels)]
    run(tensors, scale=1 / 75, make_grad=flat)


@needs_kernels
def test_channel_pairs_with_a_given_kernel_in_a_slice():
    tensors = [halves(2, 10, 9, 7)[:, 2:8], random(2, 6, 3, 3, dtype=torch.bfloat16)]
    run(tensors, dilations=(1, 2), make_grad=lambda out: halves(*out.shape))


@needs_kernels
@pytest.mark.skipif(ON_GPU, reason="depends on the card")
def test_which_maps_go_in_pairs():
    x = halves(1, 8, 6, 7)
    assert planes_in_a_lane(x, x) == [2, 2, 2]
    assert planes_in_a_lane(x, x.contiguous()) == [2, 1, 1]
    for unpaired in (x[:, :5], x[:, 1:5], torch.from_dlpack(x[:, 1:5]), x[:, ::2], x.half()):
        assert planes_in_a_lane(unpaired, unpaired) == [1, 1, 1]
