import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import batch_norm_act
from tests.harness import (
    DEVICE,
    check,
    each_backend,
    each_dtype,
    each_layout,
    evaluate,
    launched,
    needs_kernels,
    random,
    strided_like,
)
from tests.ops import exact

APPLYING = ("batch_norm_forward", "batch_norm_sums", "batch_norm_backward")
MEASURING = ("batch_norm_statistics", "batch_norm_finish")


def running(channels, dtype=torch.float32):
    return [random(channels, dtype=dtype), random(channels, dtype=dtype).abs() + 0.5]


def holds(tensors, backend, training=True, activation="silu", **options):
    """`tensors` are x and then, as far as they go, the weight, the bias and the residual."""
    buffers = running(tensors[0].shape[1])
    ours, reference = (
        lambda x, weight=None, bias=None, residual=None, m=module: m.batch_norm_act(
            x, *buffers, weight, bias, training, activation=activation, residual=residual
        )
        for module in (fusedops, exact)
    )
    return check(ours, reference, tensors, backend, APPLYING + MEASURING * training, **options)


@each_backend
@each_dtype
@each_layout
@pytest.mark.parametrize(("training", "activation"), [(True, "silu"), (True, "relu"), (True, None), (False, "silu")])
def test_values_and_gradients(backend, dtype, layout, training, activation):
    x, residual = (random(2, 20, 9, 15, dtype=dtype, layout=layout) for _ in range(2))
    out, *_ = holds([x, random(20), random(20), residual], backend, training, activation, check_addresses=True)
    assert out.is_contiguous(memory_format=layout)


@each_backend
@pytest.mark.parametrize("parameters", [0, 1])
def test_without_weight_or_bias(backend, parameters):
    holds([random(2, 3, 4, 5), random(3)][: 1 + parameters], backend)


@needs_kernels
@each_layout
def test_several_channel_blocks_and_runs_with_ragged_ends(layout, monkeypatch):
    from fusedops.batch_norm import statistics

    monkeypatch.setattr(statistics, "FINISH_RUNS", 2)
    trend = torch.linspace(-5, 5, 23, device=DEVICE)
    x = random(1, 67, 25, 23, layout=layout) + trend[:, None].repeat(2, 1)[:25]
    holds([x, random(67), random(67)], "triton", check_addresses=True)


@needs_kernels
@pytest.mark.parametrize("gap", [0, 2])
def test_channels_that_move_in_eights_whether_or_not_the_samples_do(gap):
    samples = random(2, 3 * 5 * 24 + gap)[:, : 3 * 5 * 24]
    x = samples.unflatten(1, (3, 5, 24)).permute(0, 3, 1, 2)
    holds([x, random(24), random(24)], "triton", check_addresses=True)


@needs_kernels
@each_layout
@pytest.mark.parametrize(("mean", "corner"), [(800, 0), (0, 3000), (800, -800)])
def test_the_variance_survives_a_large_mean_and_a_hot_corner(layout, mean, corner):
    x = random(3, 8, 40, 50, layout=layout) + mean
    x[0, :, 0, 0] += corner
    found = running(8)
    with fusedops.use_backend("triton"), launched() as names:
        batch_norm_act(x, *found, training=True, momentum=1.0)
    assert set(MEASURING) <= set(names)
    variance, centre = torch.var_mean(x.double(), (0, 2, 3))
    torch.testing.assert_close(found[0].double(), centre, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(found[1].double(), variance, rtol=1e-5, atol=0)
    holds([x, random(8), random(8)], "triton")


@needs_kernels
def test_a_constant_channel_gives_its_bias():
    x, bias = torch.full((3, 2, 7, 9), 1234.567, device=DEVICE), random(2)
    with fusedops.use_backend("triton"):
        out = batch_norm_act(x, None, None, None, bias, True, activation=None)
    assert torch.equal(out, bias[:, None, None].expand_as(out))


@each_backend
@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("training", [True, False])
def test_running_statistics_move_as_pytorchs_do(backend, compiler, training):
    torch.compiler.reset()
    found = [strided_like(buffer).copy_(buffer) if compiler is None else buffer for buffer in running(5)]
    expected, weight = [buffer.clone() for buffer in found], random(5)

    def ours(x, weight):
        return batch_norm_act(x, *found, weight, None, training, 0.3, 1e-2)

    def theirs(x, weight):
        return F.silu(F.batch_norm(x, *expected, weight, None, training, 0.3, 1e-2))

    ours = torch.compile(ours, backend=compiler, fullgraph=True) if compiler else ours
    for _ in range(2):
        tensors, grads = [3 * random(2, 5, 3, 4) + 1, weight], [random(2, 5, 3, 4)]
        with fusedops.use_backend(backend), launched() as names:
            results = evaluate(ours, tensors, grads)
        assert names.count("batch_norm_finish") == (training and backend == "triton")
        torch.testing.assert_close(results, evaluate(theirs, tensors, grads))
        torch.testing.assert_close(found, expected)


@each_backend
def test_an_empty_batch_leaves_the_running_statistics(backend):
    before = running(3)
    after = [buffer.clone() for buffer in before]
    with fusedops.use_backend(backend):
        batch_norm_act(random(0, 3, 4, 4), *after, training=True)
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@each_backend
@pytest.mark.parametrize("activation", ["silu", "relu", None])
def test_a_nan_comes_through_and_the_result_may_change_in_place(backend, activation):
    x = random(2, 2, 3, 3)
    x[0, 0, 0, 0] = torch.nan
    with fusedops.use_backend(backend):
        out = batch_norm_act(x.requires_grad_(), None, None, training=True, activation=activation)
    out.mul_(2).sum().backward()
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all() and x.grad[:, 1].isfinite().all()


@needs_kernels
def test_backward_keeps_only_the_input_and_two_numbers_a_channel():
    x, residual, kept = random(2, 3, 4, 5).requires_grad_(), random(2, 3, 4, 5).requires_grad_(), []
    with fusedops.use_backend("triton"), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        batch_norm_act(x, *running(3), training=True, residual=residual)
    assert kept[0] is x and [tensor.shape for tensor in kept[1:]] == [(3,), (3,)]
