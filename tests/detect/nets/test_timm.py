import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedet
from fusedet.nets.backbones.pools import SafePools
from fusedops.runtime.layout import is_channels_last


@pytest.mark.parametrize(
    ("backbone", "is_chain"),
    [
        ("resnet18", True),
        ("cs3darknet_focus_s", True),
        ("pvt_v2_b0", True),
        ("test_efficientnet", False),
        ("test_vit", False),
        ("test_mambaout", False),
    ],
)
def test_timm_models_of_each_kind_give_maps_at_our_strides(backbone, is_chain):
    model = fusedet.create_model("trimodal-b0", 2, backbone=backbone, fusion="gaff")
    maps = model.backbone(torch.rand(2, 5, 64, 96))
    assert [tuple(x.shape[1:]) for x in maps.values()] == [
        (256, 16, 24),
        (256, 8, 12),
        (256, 4, 6),
        (256, 2, 3),
        (256, 1, 2),
    ]
    assert model.backbone.encoder.streams[0].is_chain == is_chain


@pytest.mark.parametrize("backbone", ["resnet18", "cs3darknet_focus_s", "pvt_v2_b0"])
def test_a_paused_stream_gives_timms_own_maps(backbone):
    encoder = fusedet.create_model("cmee-n", 2, backbone=backbone, modalities="thermal").backbone.eval()
    image = torch.rand(1, 1, 64, 96)
    torch.testing.assert_close(encoder(image), encoder.streams[0].net(image)[-3:])


def test_pretrained_weights_reach_both_streams_and_reload_offline(tmp_path, monkeypatch, batch):
    name = "resnet18.a1_in1k"
    try:
        stem = timm.create_model(name, pretrained=True).conv1.weight
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    model = fusedet.create_model("cmee-n", 2, size=64, backbone=name, pretrained=True)
    rgb, thermal = (stream.net.conv1.weight for stream in model.backbone.streams)
    assert torch.equal(rgb, stem)
    torch.testing.assert_close(thermal, stem.sum(1, keepdim=True))
    assert sum(model(*batch).values()).isfinite()

    fusedet.save_model(model, tmp_path / "model.safetensors")
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    assert torch.equal(fusedet.load_model(tmp_path / "model.safetensors").backbone.streams[0].net.conv1.weight, stem)


class PoolGradients(TorchDispatchMode):
    """For each backward of a pool that `counts`, whether its map is channels-last."""

    def __init__(self, counts):
        super().__init__()
        self.counts, self.channels_last = counts, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "pool2d" in op.name() and "backward" in op.name() and self.counts(op.name(), args):
            self.channels_last.append(is_channels_last(args[1]))
        return op(*args, **kwargs or {})


class PoolingFusion(torch.nn.Module):
    def forward(self, a, b):
        return torch.nn.functional.avg_pool2d(a + b, 3, 1, padding=(1, 1))


@pytest.mark.parametrize("backbone", ["res2net50_48w_2s", "poolformer_s12", "inception_v3", None])
def test_no_padded_average_gets_a_channels_last_map(backbone):
    """CUDA's gradient for those is wrong in torch 2.11."""
    fusedet.register_fusion("pooling", lambda channels: PoolingFusion())
    options = {"backbone": backbone, "modalities": "thermal"} if backbone else {"fusion": "pooling", "width": 1 / 16}
    model = fusedet.create_model("cmee-n", 2, **options).to(memory_format=torch.channels_last)
    maps = model.backbone(torch.rand(2, len(model.config.channels), 96, 96))
    with PoolGradients(lambda name, args: "::avg" in name and any(args[4])) as seen:
        sum(x.sum() for x in maps).backward()
    assert seen.channels_last and not any(seen.channels_last)


@pytest.mark.parametrize("pool", [torch.nn.MaxPool2d(2), torch.nn.AvgPool2d(2), torch.nn.AdaptiveAvgPool2d(2)], ids=str)
def test_no_pool_gets_a_channels_last_map_on_mps(pool, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    x = torch.rand(2, 3, 8, 8).to(memory_format=torch.channels_last).requires_grad_()
    with SafePools():
        pooled = pool(x)
    with PoolGradients(lambda *_: True) as seen:
        pooled.sum().backward()
    assert seen.channels_last == [False] and is_channels_last(pooled) and torch.allclose(pooled, pool(x))


def test_our_own_pools_get_no_channels_last_map_on_mps(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    encoder = fusedet.create_model("cmee-n", 2, width=1 / 16, kv_stride=2).backbone
    maps = encoder(torch.rand(2, 4, 96, 96))
    with PoolGradients(lambda *_: True) as seen:
        sum(x.sum() for x in maps).backward()
    assert seen.channels_last and not any(seen.channels_last)


def test_a_timm_encoder_compiles_whole():
    encoder = fusedet.create_model("cmee-n", 2, backbone="poolformer_s12", modalities="thermal").backbone
    image = torch.rand(1, 1, 64, 64)
    torch.testing.assert_close(torch.compile(encoder, backend="eager", fullgraph=True)(image), encoder(image))
