"""Chains that share a first convolution, or end in a concatenation or a gate."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn import BatchNorm2d, Conv2d, ReLU, SiLU, SyncBatchNorm

import fusedops
from fusedops import nn
from fusedops.nn.functional import Branch, concatenated, folded, forked, sequential
from fusedops.nn.sequential import gated
from tests.harness import (
    DEVICE,
    check,
    each_backend,
    each_dtype,
    each_layout,
    launched,
    needs_kernels,
    random,
    stride_zero_like,
    strided_like,
)
from tests.nn.blocks import assert_all_close, step

KERNELS = ("batch_norm_statistics", "batch_norm_forward", "batch_norm_sums", "batch_norm_backward")


def norm_of(weight, bias):
    norm = BatchNorm2d(len(weight), track_running_stats=False)
    norm._parameters.update(weight=weight, bias=bias)
    return norm


def normalised(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


@needs_kernels
@each_dtype
@each_layout
def test_a_concatenation_against_float64(dtype, layout):
    def ours(a, residual, b, copied, *affine):
        first, second = [norm_of(*affine[:2]), SiLU()], [norm_of(*affine[2:]), ReLU()]
        return concatenated(Branch(first, a, residual), Branch([], copied), Branch(second, b))

    def reference(a, residual, b, copied, *affine):
        return torch.cat([F.silu(normalised(a, *affine[:2])) + residual, copied, normalised(b, *affine[2:]).relu()], 1)

    maps = [random(2, width, 5, 7, dtype=dtype, layout=layout) for width in (5, 5, 16, 3)]
    tensors = [*maps, *(random(width) for width in (5, 5, 16, 16))]
    out, *_ = check(ours, reference, tensors, kernels=KERNELS, make_grad=strided_like, check_addresses=True)
    assert out.is_contiguous(memory_format=layout)


@needs_kernels
@each_dtype
@each_layout
@pytest.mark.parametrize("make_grad", [torch.randn_like, stride_zero_like])
def test_a_gate_against_float64(dtype, layout, make_grad):
    def ours(x, target, *affine):
        return gated([norm_of(*affine)], x, target)

    def reference(x, target, *affine):
        return target + target * normalised(x, *affine).sigmoid()

    tensors = [*(random(2, 20, 9, 15, dtype=dtype, layout=layout) for _ in range(2)), random(20), random(20)]
    check(ours, reference, tensors, kernels=KERNELS, make_grad=make_grad, check_addresses=True)


@needs_kernels
def test_a_frozen_gate_still_gives_its_target_a_gradient():
    norm, x = BatchNorm2d(3).to(DEVICE).eval().requires_grad_(False), random(2, 3, 4, 5)

    def reference(target):
        return target + target * (x.to(target) / (1 + norm.eps) ** 0.5).sigmoid()

    check(lambda target: gated([norm], x, target), reference, [random(2, 3, 4, 5)], kernels=["batch_norm_backward"])


class TwoWays(torch.nn.Module):
    def __init__(self, norm=BatchNorm2d):
        super().__init__()
        self.enter, self.bypass, self.deepen = (
            nn.Sequential(Conv2d(inputs, outputs, 1, bias=False), norm(outputs), SiLU(inplace=True))
            for inputs, outputs in ((4, 3), (4, 5), (3, 3))
        )

    def forward(self, x):
        enter, bypass = forked([self.enter, self.bypass], x)
        deep = sequential(*enter)
        return concatenated(Branch([self.deepen], deep, deep), bypass)

    def stock(self, x):
        deep = self.enter(x)
        return torch.cat([deep + self.deepen(deep), self.bypass(x)], dim=1)


def holds(ours, call=None, backend="triton"):
    """Returns the kernels that ran."""
    twin, maps = copy.deepcopy(ours.to(DEVICE)), [random(2, 4, 3, 5, layout=torch.channels_last)]
    with fusedops.use_backend(backend), launched() as names:
        found = step(ours, maps, call)
    with fusedops.use_backend("torch"):
        assert_all_close(found, step(twin, maps, twin.stock), 1e-5)
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())
    return names


@each_backend
@pytest.mark.parametrize("norm", [BatchNorm2d, SyncBatchNorm])
def test_branches_give_the_results_gradients_and_buffers_of_their_layers(backend, norm):
    fused = backend == "triton" and norm is BatchNorm2d
    assert holds(TwoWays(norm), backend=backend).count("batch_norm_forward") == 3 * fused


@needs_kernels
@pytest.mark.parametrize("name", ["enter", "bypass.0", "bypass.1", "deepen", "deepen.2"])
def test_a_hooked_layer_is_called(name):
    ours = TwoWays()
    ours.get_submodule(name).register_forward_hook(lambda layer, inputs, out: out * out)
    assert "batch_norm_forward" in holds(ours)


@needs_kernels
@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_branches_compile_whole(compiler, dynamic):
    torch.compiler.reset()
    ours = TwoWays()
    compiled = torch.compile(ours, backend=compiler, fullgraph=True, dynamic=dynamic)
    assert holds(ours, compiled).count("batch_norm_backward") == 3


@needs_kernels
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_folded_branches_export(backend):
    ours, x = TwoWays().to(DEVICE).eval(), random(2, 4, 3, 5)
    with fusedops.use_backend(backend):
        program = torch.export.export(folded(ours), (x,))
    assert ("joined_norm_acts" in str(program.graph)) == (backend == "triton")
    with fusedops.use_backend("torch"):
        torch.testing.assert_close(program.module()(x), ours.stock(x))


@needs_kernels
def test_parts_of_another_dtype_or_size_are_left_to_pytorch():
    chain, x = nn.Sequential(BatchNorm2d(4), SiLU()).to(DEVICE), random(2, 4, 3, 5)
    with fusedops.use_backend("triton"):
        assert concatenated(Branch(chain, x), Branch([], x.double())).dtype == torch.float64
        with pytest.raises(RuntimeError, match="must match"):
            concatenated(Branch(chain, x), Branch([], x[:, :, :2]))
