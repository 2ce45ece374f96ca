"""`released.npz` is from our run of the authors' code (8f4e31e) with the stand-in weights and inputs made here.

It lists the keys and shapes of their state dicts, and holds 251 evenly spaced values of each output.
"""

import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.ops import MultiScaleRoIAlign
from typer.testing import CliRunner

import fusedet
from fusedet.commands import app
from fusedet.nets.released import convert, read_released
from fusedops.nn import CSSA, GAFF

REFERENCE = dict(np.load(Path(__file__).with_name("released.npz")))
BLOCK_KEYS = {
    "eca_rgb.f": "score.0",
    "eca_aux.f": "score.1",
    "se_rgb": "reweigh.0",
    "se_aux": "reweigh.1",
    "fc1": "squeeze",
    "fc2": "excite",
    "inter_attn.conv_rgb": "guide.0",
    "inter_attn.conv_aux": "guide.1",
    "merge_conv": "merge",
    "merge_bn": "norm",
}


def normal(name, shape):
    return torch.as_tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape), dtype=torch.float32)


def stand_in(key, shape):
    if key.endswith("num_batches_tracked"):
        return torch.tensor(0)
    if len(shape) > 1:
        return normal(key, shape) / math.sqrt(math.prod(shape[1:]))
    return 1 + 0.1 * normal(key, shape).abs() if key.endswith((".weight", "running_var")) else 0.1 * normal(key, shape)


def their_weights(name):
    rows = (line.split("\t") for line in REFERENCE[f"{name}_keys"].item().decode().splitlines())
    return {key: stand_in(key, [int(side) for side in shape.split("x") if side]) for key, shape in rows}


def sampled(x):
    return x.flatten()[np.linspace(0, x.numel() - 1, 251).astype(int)]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    torch.save({"epoch": 3, "model_state_dict": their_weights("b0")}, folder / "theirs.pth")
    arguments = ["convert", str(folder / "theirs.pth"), str(folder / "ours.safetensors")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert isinstance(CliRunner().invoke(app, arguments).exception, FileExistsError)
    return fusedet.load_model(folder / "ours.safetensors").requires_grad_(False)


def distance(ours, theirs):
    return np.linalg.norm(ours.detach().numpy() - theirs) / np.linalg.norm(theirs)


def test_the_converted_backbone_gives_their_maps(converted):
    images = normal("images", (2, 5, 64, 96))
    maps = {f"stage{stage}": x for stage, x in enumerate(converted.backbone.encoder(images), start=1)}
    maps |= {f"fpn_{level}": x[:, :16] for level, x in converted.backbone(images).items()}
    assert (converted.config.name, converted.classes) == ("trimodal-b0", ["vehicle"])
    assert maps.keys() == {name for name in REFERENCE if name.startswith(("stage", "fpn"))}
    assert max(distance(sampled(x), REFERENCE[name]) for name, x in maps.items()) < 1e-4


def test_the_converted_model_prepares_frames_and_predicts_as_theirs(converted):
    theirs = FasterRCNN(
        converted.backbone,
        num_classes=2,
        image_mean=[0.485, 0.456, 0.406, 0.5, 0.5],
        image_std=[0.229, 0.224, 0.225, 0.5, 0.5],
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2", "3", "pool"], 7, 2),
        rpn_anchor_generator=converted.rpn.anchor_generator,
    ).eval()
    theirs.load_state_dict(converted.state_dict())
    for height, width in [(301, 391), (333, 77)]:
        image = torch.rand(5, height, width)
        expected = theirs.transform([image * 255])[0].tensors
        assert distance(converted.prepare([image])[0], expected.numpy()) < 1e-4

    image = torch.rand(5, 30, 391)
    with torch.no_grad():
        ours, expected = converted([image])[0], theirs([image * 255])[0]
    assert distance(ours["boxes"][:10], expected["boxes"][:10].numpy()) < 1e-4
    assert distance(ours["scores"][:10], expected["scores"][:10].numpy()) < 1e-4


@pytest.mark.parametrize(("name", "block"), [("cssa", CSSA), ("gaff", GAFF)])
def test_their_light_fusions_are_ours(name, block):
    weights = their_weights(name)
    for theirs, ours in BLOCK_KEYS.items():
        weights = {key.replace(theirs, ours): value for key, value in weights.items()}
    fusion = block(16).eval()
    fusion.load_state_dict(weights)
    fused = fusion(*(normal(stream, (2, 16, 6, 7)) for stream in "ab"))
    assert distance(sampled(fused), REFERENCE[name]) < 1e-4


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model_state_dict"])
def test_the_state_dict_is_found_bare_or_wrapped(wrapper, tmp_path):
    weights = {"module.layer.weight": torch.ones(2)}
    torch.save({wrapper: weights, "epoch": 1} if wrapper else weights, tmp_path / "theirs.pth")
    assert list(read_released(tmp_path / "theirs.pth")) == ["layer.weight"]
    with pytest.raises(ValueError, match="theirs.pth is not a checkpoint of"):
        convert(tmp_path / "theirs.pth")


def test_a_pickled_object_is_refused_and_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Touch()}, tmp_path / "theirs.pth")
    with pytest.raises(ValueError, match="theirs.pth.*other than tensors"):
        convert(tmp_path / "theirs.pth")
    assert not (tmp_path / "ran").exists()
