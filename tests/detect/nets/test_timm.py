import pytest
import timm
import torch

import fusedet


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
