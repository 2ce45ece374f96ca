"""Where the CMEE-Det paper speaks, `cmee-paper` and its recipe follow it."""

import json

import pytest
import torch
import torch.nn.functional as F

import fusedet
from fusedet.export.graph import DetectorGraph
from fusedet.nets.heads.anchor_loss import WEIGHTS
from fusedet.nets.zoo import AS_PRINTED
from fusedet.training.folder import RunFolder
from fusedops import use_backend
from fusedops.runtime.layout import to_map, to_tokens
from tests.harness import DEVICE, each_backend
from tests.nn.blocks import assert_all_close, step


def paper(**options):
    torch.manual_seed(0)
    return fusedet.create_model("cmee-paper", 2, size=96, width=1 / 8, stages="4", **options)


@each_backend
def test_eq_19(backend):
    block, maps = paper().fusions[4].cmffm.to(DEVICE), torch.randn(2, 2, 128, 3, 4, device=DEVICE)

    def printed(a, b):
        joint = to_map(block._interact([to_tokens(a), to_tokens(b)], a), a)
        separable = block.expand_norm(block.expand(block.depthwise(F.relu(block.reduce(joint)))))
        return block.norm(block.shortcut(joint) + F.relu(separable))

    with use_backend(backend):
        assert_all_close(step(block, maps), step(block, maps, printed), 2e-5)


def test_eq_20():
    batch = torch.rand(1, 4, 64, 96), [{"boxes": torch.tensor([[4.0, 6, 24, 50]]), "labels": torch.tensor([1])}]
    printed, ours = paper()(*batch), paper(printed_eq20=False)(*batch)
    weights = {name: (printed[name] / ours[name]).item() * WEIGHTS["focal"][name] for name in printed}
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
