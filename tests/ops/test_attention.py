import pytest
import torch

import fusedops
from fusedops.attention import torch_form
from tests.harness import (
    check,
    each_backend,
    each_dtype,
    launched,
    needs_gpu,
    needs_kernels,
    random,
    stride_zero_like,
    strided_like,
)
from tests.ops import exact

KERNELS = ("attention_forward", "attention_backward_queries", "attention_backward_keys")


def streams(tokens_a, tokens_b, heads, width, dtype=torch.float32, batch=1):
    """Each stream's q, k and v, as views into one projection."""
    return [x for tokens in (tokens_a, tokens_b) for x in random(batch, tokens, 3, heads, width, dtype=dtype).unbind(2)]


def run(tensors, backend="triton", options=lambda *extra: {}, kernels=(), **settings):
    """`options` turns the tensors after the first six into keyword arguments."""

    def form(module):
        return lambda *x: module.bidirectional_cross_attention(x[:3], x[3:6], **options(*x[6:]))

    return check(form(fusedops), form(exact), tensors, backend, {*KERNELS, *kernels}, **settings)


@each_backend
@each_dtype
@pytest.mark.parametrize("width", [8, 20, 32, 40, 64])
def test_unequal_token_counts_over_several_tiles(backend, dtype, width):
    run(streams(133, 37, 1, width, dtype), backend)


@each_backend
@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (3, 3), (17, 128), (128, 16)])
def test_extreme_sizes(backend, tokens, width):
    run(streams(tokens, 5, 2, width, batch=2 if tokens < 17 else 1), backend, check_addresses=True)


@each_backend
def test_fewer_keys_than_queries(backend):
    tensors = [random(1, tokens, 2, 8) for tokens in (70, 9, 9, 20, 66, 66)]
    run(tensors, backend)


@needs_kernels
@pytest.mark.parametrize(("dtype", "batch", "heads"), [(torch.float32, 2, 1), (torch.float16, 1, 2)], ids=str)
def test_programs_share_the_queries_of_few_keys(dtype, batch, heads):
    """a's queries end in a ragged part, and b's leave a part empty."""
    tensors = [random(batch, tokens, heads, 20, dtype=dtype) for tokens in (261, 5, 5, 40, 65, 65)]
    run(tensors, kernels=["sum_partials"], check_addresses=True)


@needs_kernels
def test_shared_queries_give_one_wanted_gradient():
    tensors, grads = [random(1, tokens, 1, 8) for tokens in (130, 3, 3, 140, 4, 4)], []
    for backend in ("triton", "torch"):
        with fusedops.use_backend(backend), launched() as names:
            tensors[2].requires_grad_()
            out = fusedops.bidirectional_cross_attention(tensors[:3], tensors[3:])[1]
            grads += torch.autograd.grad(out.square().sum(), tensors[2])
        assert ("sum_partials" in names) == (backend == "triton")
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@each_backend
@pytest.mark.parametrize("shape", [(), (8,), (2, 1), (2, 8), (70, 1, 1), (2, 1, 1, 1), (2, 70, 2, 8)], ids=str)
def test_residuals_and_broadcast_gates(backend, shape):
    tensors = [*streams(70, 6, 2, 8, batch=2), random(2, 70, 2, 8), random(2, 6, 2, 8), random(*shape), random(2, 8)]
    run(tensors, backend, lambda *x: {"residuals": x[:2], "gates": x[2:]})


@each_backend
@each_dtype
def test_a_zero_gate_gets_its_gradient(backend, dtype):
    tensors = [*streams(20, 9, 2, 8, dtype), 100 * random(1, 20, 2, 8, dtype=dtype), 0 * random(2, 8, dtype=dtype)]
    found = run(tensors, backend, lambda residual, gate: {"residuals": (residual, None), "gates": (gate, 0.5)})
    assert torch.equal(found[0], tensors[6]) and found[-1].abs().min() > 0


@each_backend
def test_a_gate_on_one_side_only(backend):
    run([*streams(9, 7, 1, 8), random(8)], backend, lambda gate: {"gates": (None, gate)}, check_addresses=True)


@each_backend
@each_dtype
def test_peaked_scores(backend, dtype):
    run(streams(70, 75, 1, 16, dtype), backend, lambda: {"scale": 4.0})


@each_backend
def test_scores_that_are_all_very_negative(backend):
    """A padded key scores 0, and its weight would overflow if backward didn't mask it."""
    q_a, k_a, v_a, q_b, k_b, v_b = streams(9, 11, 1, 8, torch.float16)
    run([q_a + 7, k_a - 7, v_a, q_b + 7, k_b - 7, v_b], backend)


@each_backend
@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_any_scale(backend, scale):
    run(streams(70, 9, 1, 8), backend, lambda: {"scale": scale})


@each_backend
@pytest.mark.parametrize("make_grad", [strided_like, stride_zero_like])
def test_awkward_strides(backend, make_grad):
    tensors = [strided_like(x) for x in streams(9, 7, 2, 8, batch=2)]
    tensors[4] = tensors[4][:, :, :1].expand(-1, -1, 2, -1)
    run(tensors, backend, make_grad=make_grad, check_addresses=True)


@needs_kernels
def test_bfloat16():
    run(streams(70, 9, 1, 16, torch.bfloat16))


def kept_elements(backend, tensors):
    sizes = []
    with (
        fusedops.use_backend(backend),
        torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x),
    ):
        fusedops.bidirectional_cross_attention(
            *([x.detach().requires_grad_() for x in side] for side in (tensors[:3], tensors[3:]))
        )
    return max(sizes)


@each_backend
def test_no_scores_are_kept(backend):
    assert kept_elements(backend, [strided_like(x) for x in streams(100, 100, 1, 3)]) <= 100 * 8


def test_devices_without_a_fused_sdpa_go_in_chunks(monkeypatch):
    monkeypatch.setattr(torch_form, "has_fused_sdpa", lambda q: False)
    tensors = [strided_like(x) for x in streams(300, 260, 1, 4)]
    run(tensors, "torch")
    assert kept_elements("torch", tensors) <= 300 * 4


@needs_gpu
@each_dtype
@pytest.mark.parametrize(
    "shape", [(6400, 2, 8), (1600, 8, 16), (400, 8, 32), (8320, 1, 64), (130, 8, 64), (700, 2, 128)]
)
def test_detector_sizes(dtype, shape):
    tokens, heads, width = shape
    run(streams(tokens, tokens, heads, width, dtype, batch=2))
