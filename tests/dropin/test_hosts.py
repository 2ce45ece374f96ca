"""What other people's trainers do to a block."""

import copy
import io

import pytest
import torch
from torch import distributed
from torch.nn import Conv2d, Linear
from torch.nn.parallel import DistributedDataParallel

import fusedops
from fusedops import nn
from kernels_bench.plain import make_plain
from tests.harness import DEVICE, ON_GPU, each_backend, needs_kernels
from tests.nn.blocks import (
    BLOCKS,
    CHANNELS,
    ONE_OF_EACH,
    assert_all_close,
    build,
    each_block,
    each_fused_block,
    loss_of,
    step,
)

each_block_and_backend = pytest.mark.parametrize(
    ("backend", "name"),
    [("torch", name) for name in BLOCKS] + [pytest.param("triton", name, marks=needs_kernels) for name in ONE_OF_EACH],
)


@each_block_and_backend
def test_copies_and_whole_pickles_give_the_same_result(backend, name):
    block, maps = build(name, batch=1)
    with fusedops.use_backend(backend):
        expected = block.eval()(*maps)
        file = io.BytesIO()
        torch.save(block, file)
        for twin in (copy.deepcopy(block), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            torch.testing.assert_close(twin(*maps), expected, atol=0, rtol=0)


@each_backend
@each_block
def test_the_meta_device(backend, name):
    _, maps = build(name, device="meta")
    with torch.device("meta"), fusedops.use_backend(backend):
        block = BLOCKS[name]()
        assert step(block, maps)[0].shape == maps[0].shape


@each_block_and_backend
def test_every_parameter_is_found_by_name_and_has_a_gradient(backend, name):
    block, maps = build(name)
    found = [getattr(module, kind, None) for module in block.modules() for kind in ("weight", "bias")]
    assert {id(p) for p in found if isinstance(p, torch.nn.Parameter)} == {id(p) for p in block.parameters()}
    with fusedops.use_backend(backend):
        gradients = step(block, maps)[-len(list(block.parameters())) :]
    # CSSA's switch is hard. BatchNorm cancels the biases before it, which CMFFM has for its published sizes.
    idle = [key for (key, _), grad in zip(block.named_parameters(), gradients) if grad.abs().max() < 1e-3]
    assert set(idle) <= {"score.0.weight", "score.1.weight", "expand.bias", "expand_norm.bias"}


@each_backend
@each_fused_block
def test_changed_layers_are_read_at_call_time(backend, name):
    block, maps = build(name, batch=1)
    block(*maps)
    for module in block.modules():
        if isinstance(module, (torch.nn.BatchNorm2d, torch.nn.LayerNorm)):
            module.eps, module.momentum = 0.1, 0.03
        elif isinstance(module, torch.nn.ReLU):
            module.inplace = True
        elif isinstance(module, (torch.nn.Conv2d, torch.nn.Linear)):
            module.weight = torch.nn.Parameter(torch.nn.init.kaiming_normal_(torch.empty_like(module.weight)))
    plain = make_plain(copy.deepcopy(block))
    with fusedops.use_backend(backend):
        assert_all_close(step(block, maps), step(plain, maps), 1e-4)
    torch.testing.assert_close(block.state_dict(), plain.state_dict())


@needs_kernels
@each_fused_block
def test_swapped_and_hooked_layers_are_called(name):
    block, maps = build(name, batch=1)
    for module in list(block.modules()):
        for key, child in module.named_children():
            if isinstance(child, torch.nn.ReLU):
                setattr(module, key, torch.nn.SiLU())
            elif isinstance(child, (torch.nn.Conv2d, torch.nn.Linear)):
                child.register_forward_hook(lambda layer, inputs, out: out * 0.5)
    with fusedops.use_backend("triton"):
        found = step(block, maps)
    with fusedops.use_backend("torch"):
        assert_all_close(found, step(block, maps), 1e-4)


REPLACEMENTS = [
    ("EFEM", "edge", lambda: Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)),
    ("MSFFM", "refine.0", lambda: Conv2d(16, 16, 3, padding=1, groups=16, padding_mode="reflect")),
    ("CMFFM", "depthwise", lambda: Conv2d(8, 8, 5, padding=2, groups=8)),
    ("CMFFM", "shortcut", lambda: Conv2d(32, 16, 1)),
    ("CMFFM", "widen.0", lambda: Linear(16, 16, bias=False)),
    ("CMFFM", "stream_norm.1", lambda: torch.nn.LayerNorm(16, elementwise_affine=False)),
    ("CMFFM context", "attention.project.0", lambda: Linear(16, 32)),
    ("MAGE", "spatial_out", lambda: Conv2d(16, 2, 7, padding=3)),
    ("MAGE", "spatial_hidden", lambda: Conv2d(32, 16, 1, bias=False)),
    ("BiTE", "attention.project.1", lambda: Linear(16, 48)),
    ("BiTE", "depthwise", lambda: Conv2d(32, 32, 3, padding=1)),
    ("BiTE", "merge", lambda: Conv2d(32, 16, 1, bias=False)),
]


@needs_kernels
@pytest.mark.parametrize(("name", "path", "make"), REPLACEMENTS, ids=[f"{n} {path}" for n, path, _ in REPLACEMENTS])
def test_a_layer_of_the_same_class_with_other_settings_is_called(name, path, make):
    block, maps = build(name, batch=1)
    layer = make().to(DEVICE)
    block.set_submodule(path, layer)
    with fusedops.use_backend("triton"):
        found = step(block, maps)
    block.set_submodule(path, torch.nn.Sequential(layer))
    with fusedops.use_backend("torch"):
        assert_all_close(found, step(block, maps), 1e-4)


def test_context_attention_through_a_wrapped_projection_is_unchanged():
    block, maps = build("CMFFM context")
    expected = step(block, maps)
    block.attention.project[0] = torch.nn.Sequential(block.attention.project[0])
    assert_all_close(step(block, maps), expected, 1e-4)


@each_backend
@pytest.mark.parametrize("name", ["EFEM", "MSFFM", "CMFFM", "GAFF"])
def test_sync_batch_norm(backend, name):
    block, maps = build(name, batch=1)
    converted = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in converted.modules())
    with fusedops.use_backend(backend):
        assert_all_close(step(converted, maps), step(block, maps), 1e-4)


@pytest.mark.parametrize("make", [nn.EFEM, nn.MSFFM, nn.CMFFM, nn.GAFF])
def test_norm_layer_replaces_every_batch_norm(make):
    kinds = {type(module) for module in make(CHANNELS, norm_layer=lambda width: torch.nn.GroupNorm(4, width)).modules()}
    assert torch.nn.GroupNorm in kinds and torch.nn.BatchNorm2d not in kinds


class Host(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stream = torch.nn.Sequential(nn.EFEM(8), nn.MSFFM(8, (1,)))
        self.rectify = nn.MAGE(8)
        self.fusions = torch.nn.ModuleList([nn.CMFFM(8), nn.BiTE(8, gated=True), nn.CSSA(8), nn.GAFF(8)])

    def forward(self, a, b):
        pair = self.rectify([self.stream(a), b])
        return sum(fusion(pair) for fusion in self.fusions)


def train_in_step(rank, rendezvous, backend):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    alone, data = Host(), torch.randn(2, 2, 1, 8, 3, 4)
    model = DistributedDataParallel(copy.deepcopy(alone))
    for _ in range(2):  # A parameter left without a gradient fails the second step.
        model.zero_grad()
        with fusedops.use_backend(backend):
            out = model(*data[rank])
        loss_of(out).backward()
    sum(loss_of(alone(*sample)) / 2 for sample in data).backward()
    assert_all_close([out, *(p.grad for p in model.parameters())], [out, *(p.grad for p in alone.parameters())], 1e-4)
    distributed.destroy_process_group()


@needs_kernels
def test_two_process_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_in_step, (tmp_path / "rendezvous", "torch" if ON_GPU else "triton"), nprocs=2)
