import copy

import pytest
import torch
from torch.nn import BatchNorm2d, Conv2d, ReLU, SiLU, SyncBatchNorm

import fusedops
from fusedops import nn
from fusedops.nn.functional import sequential
from tests.harness import DEVICE, each_backend, launched, needs_kernels, random
from tests.nn.blocks import assert_all_close, step


def depthwise():
    return Conv2d(4, 4, 3, padding=1, groups=4)


def hooked(layer):
    layer.register_forward_hook(lambda layer, inputs, out: 2 * out)
    return layer


def untracked(norm):
    norm.track_running_stats = False
    return norm


# The layers, whether they are given a residual, and how often the norm's and the depthwise kernels run.
CHAINS = {
    "conv, norm, SiLU": (lambda: [Conv2d(4, 4, 1), BatchNorm2d(4, 1e-2, 0.3), SiLU(inplace=True)], False, 1, 0),
    "norm and residual": (lambda: [BatchNorm2d(4)], True, 1, 0),
    "nested": (lambda: [nn.Sequential(*(nn.Sequential(BatchNorm2d(4), ReLU()) for _ in range(2)))], True, 2, 0),
    "frozen": (lambda: [BatchNorm2d(4).eval().requires_grad_(False), SiLU()], False, 1, 0),
    "no weights": (lambda: [BatchNorm2d(4, affine=False), SiLU()], False, 1, 0),
    "no statistics": (lambda: [BatchNorm2d(4, track_running_stats=False).eval(), SiLU()], False, 1, 0),
    "statistics held still": (lambda: [untracked(BatchNorm2d(4)), SiLU()], False, 1, 0),
    "norm alone": (lambda: [BatchNorm2d(4)], False, 0, 0),
    "cumulative average": (lambda: [BatchNorm2d(4, momentum=None), SiLU()], True, 0, 0),
    "cumulative, frozen": (lambda: [BatchNorm2d(4, momentum=None).eval(), SiLU()], True, 1, 0),
    "synchronised": (lambda: [SyncBatchNorm(4), ReLU(), depthwise(), ReLU()], True, 0, 1),
    "hooked norm": (lambda: [hooked(BatchNorm2d(4)), SiLU()], True, 0, 0),
    "hooked activation": (lambda: [BatchNorm2d(4), hooked(SiLU())], True, 0, 0),
    "hooked chain": (lambda: [hooked(nn.Sequential(BatchNorm2d(4), SiLU()))], True, 1, 0),
    "depthwise": (lambda: [depthwise(), BatchNorm2d(4), ReLU(), depthwise(), SiLU()], True, 1, 2),
    "not maps": (lambda: [torch.nn.Flatten(2), torch.nn.BatchNorm1d(4), ReLU()], False, 0, 0),
}


@each_backend
@pytest.mark.parametrize("name", CHAINS)
def test_results_gradients_and_buffers_are_those_of_calling_each_layer(backend, name):
    make, adds, norms, depthwises = CHAINS[name]
    ours, maps = nn.Sequential(*make()).to(DEVICE), [random(2, 4, 3, 5) + 1]
    stock = torch.nn.Sequential(*copy.deepcopy(ours))
    with fusedops.use_backend(backend), launched() as names:
        found = step(ours, maps, (lambda x: sequential(ours, x, x)) if adds else None)
    with fusedops.use_backend("torch"):
        assert_all_close(found, step(stock, maps, (lambda x: x + stock(x)) if adds else None), 1e-5)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    ran = [names.count(kernel) for kernel in ("batch_norm_forward", "depthwise_forward")]
    assert ran == ([norms, depthwises] if backend == "triton" else [0, 0])


@needs_kernels
@pytest.mark.parametrize("residual", [lambda x: x[:1, :, :1], lambda x: x.double()], ids=["broadcast", "wider"])
def test_a_residual_of_another_shape_or_dtype_is_added_as_pytorch_does(residual):
    layers, x = torch.nn.Sequential(BatchNorm2d(4), SiLU()).to(DEVICE), random(2, 4, 3, 5)
    with fusedops.use_backend("triton"):
        torch.testing.assert_close(sequential(layers, x, residual(x)), residual(x) + layers(x), atol=1e-5, rtol=1e-5)


@needs_kernels
@pytest.mark.parametrize("batch", [0, 2])
def test_a_batch_is_counted_once_however_many_programs_finish(batch):
    layers = nn.Sequential(BatchNorm2d(20), SiLU()).to(DEVICE)
    with fusedops.use_backend("triton"):
        layers(random(batch, 20, 2, 2))
    assert layers[0].num_batches_tracked == 1


@needs_kernels
def test_autocast_leaves_a_float32_norm_in_float32():
    with fusedops.use_backend("triton"), torch.autocast(DEVICE.type, torch.float16):
        assert nn.Sequential(BatchNorm2d(4), SiLU()).to(DEVICE)(random(2, 4, 3, 5)).dtype == torch.float32


@needs_kernels
def test_a_leading_relu_in_place_changes_the_callers_tensor():
    x = random(1, 4, 3, 5)
    with fusedops.use_backend("triton"):
        nn.Sequential(ReLU(inplace=True), depthwise()).to(DEVICE)(x)
    assert x.min() == 0


@needs_kernels
def test_a_compiled_chain_updates_its_buffers():
    torch.compiler.reset()
    ours, maps = nn.Sequential(Conv2d(4, 4, 1), BatchNorm2d(4), SiLU()).to(DEVICE), [random(2, 4, 3, 5)]
    stock = torch.nn.Sequential(*copy.deepcopy(ours))
    with fusedops.use_backend("triton"), launched() as names:
        found = step(ours, maps, torch.compile(ours, backend="aot_eager", fullgraph=True))
    assert names.count("batch_norm_finish") == 1
    assert_all_close(found, step(stock, maps), 1e-5)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
