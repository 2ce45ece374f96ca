import copy

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops.layer_norm.stream import add_then_norm, stream_norm
from tests.harness import (
    DEVICE,
    check,
    each_backend,
    each_dtype,
    launched,
    needs_kernels,
    random,
    stride_zero_like,
    strided_like,
)
from tests.nn.blocks import assert_all_close, step

KERNELS = ("add_layer_norm_forward", "add_layer_norm_backward")


def layer(weight, bias):
    norm = torch.nn.LayerNorm(len(weight), 1e-3)
    norm._parameters.update(weight=weight, bias=bias)
    return norm


@each_backend
@each_dtype
@pytest.mark.parametrize(
    ("updated", "dropped", "used", "make_grad"),
    [
        (True, True, slice(2), strided_like),
        (True, False, slice(2), stride_zero_like),
        (True, True, slice(1, 2), torch.randn_like),
        (False, False, slice(1, 2), torch.randn_like),
    ],
    ids=["dropped", "added", "sum unused", "norm alone"],
)
def test_values_and_gradients(backend, dtype, updated, dropped, used, make_grad):
    factors = torch.tensor([1.25, 0, 1.25], device=DEVICE, dtype=dtype) if dropped else None

    def ours(x, weight, bias, update=None):
        return add_then_norm(layer(weight, bias), x, update, factors)[used]

    def reference(x, weight, bias, update=0):
        total = x + (update * factors.to(x.dtype)[:, None, None] if dropped else update)
        return (total, F.layer_norm(total, (20,), weight, bias, 1e-3))[used]

    shapes = [(3, 70, 20), (20,), (20,)] + [(3, 70, 20)] * updated
    check(ours, reference, [random(*shape, dtype=dtype) for shape in shapes], backend, KERNELS, make_grad, True)


@needs_kernels
def test_the_sum_alone_passes_its_gradient_on():
    x, update = (random(2, 3, 4).requires_grad_() for _ in range(2))
    with fusedops.use_backend("triton"):
        add_then_norm(layer(random(4), random(4)), x, update, x.new_tensor([2, 0]))[0].sum().backward()
    assert x.grad.unique().tolist() == [1] and [row.unique().item() for row in update.grad] == [2, 0]


@needs_kernels
def test_opcheck():
    tensors = [random(*shape).requires_grad_() for shape in [(2, 3, 4), (2, 3, 4), (4,), (4,)]]
    assert set(torch.library.opcheck(stream_norm, (*tensors, random(2), 1e-5, torch.float32)).values()) == {"SUCCESS"}


def stage():
    mit = pytest.importorskip("fusedet.nets.backbones.mit")
    made = mit.Stage(2, 3, 10, [0.0, 0.5])
    for block in made.blocks:
        block.mlp = torch.nn.Linear(10, 10)  # The real one is slow to interpret.
    return made.to(DEVICE), [random(4, 3, 8, 8, layout=torch.channels_last)]


@needs_kernels
@pytest.mark.parametrize(("mode", "tolerance"), [("eager", 1e-5), ("compiled", 1e-5), ("autocast", 1e-2)])
def test_a_mit_stage_drops_the_same_paths_as_its_layers_do(mode, tolerance):
    torch.compiler.reset()
    ours, maps = stage()
    torch.manual_seed(1)
    with fusedops.use_backend("torch"):
        expected = step(copy.deepcopy(ours), maps)
    call = torch.compile(ours, backend="aot_eager", fullgraph=True) if mode == "compiled" else ours
    call = torch.autocast(DEVICE.type, torch.float16)(call) if mode == "autocast" else call
    torch.manual_seed(1)
    with fusedops.use_backend("triton"), launched() as names:
        found = step(ours, maps, call)
    assert names.count("add_layer_norm_backward") == 8
    assert_all_close(found, expected, tolerance)


@needs_kernels
@pytest.mark.parametrize("name", ["blocks", "blocks.0", "blocks.1.norm2", "blocks.1.drop_path", "blocks.0.attn.norm"])
def test_a_mit_stage_calls_a_hooked_layer(name):
    ours, maps = stage()
    ours.eval().get_submodule(name).register_forward_hook(lambda layer, inputs, out: out.flip(1) * 2)
    with torch.no_grad(), fusedops.use_backend("triton"):
        found = ours(*maps)
    with torch.no_grad(), fusedops.use_backend("torch"):
        torch.testing.assert_close(found, ours(*maps), atol=1e-4, rtol=1e-4)
