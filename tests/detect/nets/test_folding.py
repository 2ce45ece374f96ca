import copy

import pytest
import torch
from torch.nn import BatchNorm2d, Conv2d, SiLU

import fusedet
import fusedops
from fusedet.nets.folding import folded
from fusedops import nn
from tests.harness import DEVICE, launched, needs_kernels, random


def trained(model):
    for norm in norms(model):
        norm.running_mean.normal_(0, 0.2)
        norm.running_var.uniform_(0.5, 2)
        norm.weight.data.normal_()
        norm.bias.data.normal_(0, 0.2)
    return model


def norms(model):
    return [module for module in model.modules() if isinstance(module, BatchNorm2d)]


@pytest.mark.parametrize(
    ("name", "options", "left"),
    [
        ("cmee-n", {"width": 0.125}, 0),
        ("cmee-n", {"width": 0.125, "printed_eq19": True}, 3),
        ("cmee-n", {"width": 0.125, "backbone": "test_resnet", "fusion": "gaff"}, 2),  # After each deep stem.
        ("cmee-n", {"width": 0.125, "backbone": "cs3darknet_s", "modalities": ("rgb",)}, 0),
        ("trimodal-b0", {"modalities": ("rgb", "thermal"), "fusion": "cmee", "stages": (2,)}, 0),
    ],
)
@torch.no_grad()
def test_a_folded_detector_gives_the_same_features_and_leaves_the_original(name, options, left):
    model = trained(fusedet.create_model(name, 2, **options))
    before, pixels = copy.deepcopy(model.state_dict()), torch.randn(1, len(model.config.channels), 64, 64)
    short = folded(model)
    assert len(norms(short)) == left and not any(module.training for module in short.modules())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(short.features(pixels), model.eval().features(pixels), rtol=1e-4, atol=1e-4)
    assert list(short.fusions) == list(model.fusions)


class Listener(list):
    def hear(self, module, inputs, out):
        self.append(out)


def test_a_hooked_layer_stays_and_reports_to_its_own_listener():
    chain, heard = trained(nn.Sequential(Conv2d(3, 4, 1), BatchNorm2d(4), SiLU())).eval(), Listener()
    chain[0].register_forward_hook(heard.hear)
    x = torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(nn.functional.folded(chain)(x), chain(x))
    torch.testing.assert_close(heard[0], heard[1])


def test_a_norm_without_running_statistics_stays():
    assert norms(nn.functional.folded(nn.Sequential(Conv2d(3, 4, 1), BatchNorm2d(4, track_running_stats=False))))


@needs_kernels
def test_bias_activation_and_residual_are_one_launch():
    chain = trained(nn.Sequential(Conv2d(4, 4, 3, padding=1), BatchNorm2d(4), SiLU())).to(DEVICE).eval()
    x, short = random(2, 4, 5, 6, layout=torch.channels_last), nn.functional.folded(chain)
    with fusedops.use_backend("triton"), launched(check_addresses=True) as names:
        found = nn.functional.sequential(short, x, x)
    assert names == ["batch_norm_forward"]
    torch.testing.assert_close(found, (x + chain.double()(x.double())).float())
