"""Where the CMEE-Det paper speaks, `cmee-paper` and its recipe follow it."""

import json

import pytest
import torch
import torch.nn.functional as F

import fusedet
from fusedet.export.graph import DetectorGraph
from fusedet.nets.heads.anchor_loss import GAIN, WEIGHTS
from fusedet.nets.zoo import AS_PRINTED
from fusedet.training.folder import RunFolder


def paper(**options):
    torch.manual_seed(0)
    return fusedet.create_model("cmee-paper", 2, size=96, width=1 / 8, stages="4", **options)


def test_eq_19():
    block, joint = paper().fusions[4].cmffm, []
    block.reduce.register_forward_hook(lambda layer, inputs, out: joint.extend(inputs))
    found = block(*torch.randn(2, 2, 128, 3, 4))
    separable = block.expand_norm(block.expand(block.depthwise(F.relu(block.reduce(joint[0])))))
    torch.testing.assert_close(found, block.norm(block.shortcut(joint[0]) + F.relu(separable)))


def test_eq_20():
    batch = torch.rand(1, 4, 64, 96), [{"boxes": torch.tensor([[4.0, 6, 24, 50]]), "labels": torch.tensor([1])}]
    printed, ours = paper()(*batch), paper(printed_eq20=False)(*batch)
    weights = {name: (printed[name] / ours[name]).item() * GAIN * weight for name, weight in WEIGHTS.items()}
    assert weights == pytest.approx({"box": 0.05, "objectness": 1, "class": 1}, rel=1e-5)


def test_prediction_and_export_share_the_letterbox():
    model, image = paper(), torch.rand(4, 30, 96)
    pixels, sizes = model.prepare([image])
    assert (pixels.shape, sizes) == ((1, 4, 96, 96), [(30, 96)])
    torch.testing.assert_close(DetectorGraph(model, (1, 4, 30, 96), nms=True).pixels(image[None]), pixels)


@pytest.fixture
def canvases(monkeypatch):
    seen, features = set(), fusedet.nets.cmee.CMEEDetector.features

    def note(model, pixels):
        seen.add(tuple(pixels.shape[2:]))
        return features(model, pixels)

    monkeypatch.setattr(fusedet.nets.cmee.CMEEDetector, "features", note)
    return seen


def test_the_recipe_trains_and_scores_any_size_in_a_letterbox(data, tiny, tmp_path, canvases):
    fusedet.train(data, tmp_path, recipe="paper", **tiny | {"size": 96, "epochs": 1})
    assert canvases == {(96, 96)}
    assert fusedet.load_model(tmp_path).config.changed(AS_PRINTED) == {"printed_eq20": True, "letterbox": True}


def test_a_run_of_format_1_resumes_with_the_recipe_it_began_with(data, tiny, tmp_path, monkeypatch, canvases):
    options = tiny | {"model": "cmee-paper", "recipe": "paper", "width": 1 / 8, "size": 96, "stages": "4", "epochs": 1}
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", lambda *_: None)
        fusedet.train(data, tmp_path, **options, **dict.fromkeys(AS_PRINTED, False))
    stored = json.loads((tmp_path / "run.json").read_text())
    plan = {key: value for key, value in stored["plan"].items() if key not in (*AS_PRINTED, "palette")}
    (tmp_path / "run.json").write_text(json.dumps(stored | {"format_version": 1, "plan": plan}))
    for _ in range(2):  # the second time it has finished
        assert fusedet.train(data, tmp_path, resume=True, **options)["step"] == 2
    assert not fusedet.load_model(tmp_path).config.changed(AS_PRINTED) and canvases == {(64, 96)}
