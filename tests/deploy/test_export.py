"""These follow the documented contract as a user would, with nothing from the exporter."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torchvision.ops import batched_nms, clip_boxes_to_image

from fusedet import create_model, load_model, open_dataset
from fusedet.boxes import enclosing, iou
from fusedet.export.onnx_file import export_onnx
from fusedet.nets import cmee
from fusedet.nets.heads.oriented_nms import iou_with
from tests.detect.nets.test_boxes import rectangles


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return session, {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}


def scaled(images, session):
    size = session.get_inputs()[0].shape[2:]
    return torch.nn.functional.interpolate(torch.stack(images), size, mode="bilinear", antialias=True).numpy()


def assert_same(run, image, metadata, boxes, scores, labels, zoom):
    model = load_model(run)
    model.score_threshold, model.max_detections = metadata["conf"], metadata["max_detections"]
    with torch.no_grad():
        [expected] = model([image])
    assert labels.tolist() == expected["labels"].tolist() != []
    np.testing.assert_allclose(scores, expected["scores"], atol=1e-4)
    np.testing.assert_allclose(boxes / zoom, expected["boxes"], atol=0.02)


@pytest.fixture(scope="module")
def conf(run, pairs):
    """Lets some of each frame's detections through. It lies between two scores, so that rounding decides none."""
    found = load_model(run)([image for image, _ in open_dataset(pairs, "train")])
    return min(each["scores"][9:11].mean().item() for each in found)


def test_cmee_with_nms(fusedet, run, pairs, conf, tmp_path):
    file = tmp_path / "model.onnx"
    output = fusedet("export", run, "--out", file, "--frame", "90x60", "--batch", 2, "--conf", conf, "--data", pairs)
    assert "detections are the same" in output
    session, metadata = open_session(file)
    assert [(port.name, port.shape) for port in session.get_inputs() + session.get_outputs()] == [
        ("images", [2, 4, 80, 120]),
        ("boxes", [2, 300, 4]),
        ("scores", [2, 300]),
        ("labels", [2, 300]),
        ("count", [2]),
    ]
    assert (metadata["classes"], metadata["channels"]) == (["person", "car"], ["R", "G", "B", "thermal"])
    images = [open_dataset(pairs, "train")[index][0] for index in (0, 3)]
    for image, boxes, scores, labels, count in zip(images, *session.run(None, {"images": scaled(images, session)})):
        assert_same(run, image, metadata, boxes[:count], scores[:count], labels[:count], 120 / 90)
        assert count < 300
        assert not scores[count:].any()
    proto = onnx.load(file)
    assert [(entry.domain, entry.version) for entry in proto.opset_import] == [("", 17)]
    assert not {node.op_type for node in proto.graph.node} & {"If", "Loop", "NonZero"}
    with pytest.raises(FileExistsError):
        fusedet("export", run, "--out", file)


def test_the_sample_in_the_docs(fusedet, run, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fusedet("export", run, "--out", "model.onnx", "--frame", "90x60", "--size", 90, "--max-detections", 5)
    for name, sensor in (("rgb", "visible"), ("thermal", "infrared")):
        shutil.copy(pairs / sensor / "val/frame_00004.png", f"{name}.png")
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    fusedet("predict", run, "rgb.png", "thermal.png", "--size", 90, "--max-detections", 5)
    predicted = json.loads(Path("predictions/predictions.json").read_text())["annotations"]
    np.testing.assert_allclose(names["boxes"][:, :2], [row["bbox"][:2] for row in predicted], atol=0.02)


def test_cmee_without_nms(fusedet, run, pairs, conf, tmp_path):
    fusedet("export", run, "--out", tmp_path, "--frame", "90x60", "--no-nms", "--conf", conf)
    session, metadata = open_session(tmp_path / "model.onnx")
    image = open_dataset(pairs, "train")[0][0]
    boxes, scores = (torch.from_numpy(array[0]) for array in session.run(None, {"images": scaled([image], session)}))
    anchors, labels = (scores > metadata["conf"]).nonzero().T
    boxes, scores = clip_boxes_to_image(boxes[anchors], (80, 120)), scores[anchors, labels]
    kept = batched_nms(boxes, scores, labels, metadata["nms_iou"])
    kept = kept[(boxes[kept, 2:] > boxes[kept, :2]).all(dim=1)]
    assert_same(run, image, metadata, boxes[kept], scores[kept], labels[kept], 120 / 90)


def test_oriented_boxes(fusedet, make_run, pairs, tmp_path):
    model = load_model(make_run("cmee-n", size=90, width=1 / 16, boxes="oriented", fusion="add", stages=(1, 2, 3, 4)))
    torch.manual_seed(0)
    for predictor, turn in zip(model.head.predictors, model.head.turns):
        predictor.weight.data.view(3, 7, -1)[:, 2:4] = 0  # boxes of the anchors' sizes, at any angle
        torch.nn.init.normal_(turn.weight.data.view(3, 3, -1)[:, 1:], std=0.5)
    model.score_threshold, model.nms_iou, model.max_detections = 0.25, 0.05, 30
    images = torch.stack([open_dataset(pairs, "val")[index][0] for index in (0, 1)])
    export_onnx(model, tmp_path / "model.onnx", (90, 60), batch=2)
    session, metadata = open_session(tmp_path / "model.onnx")
    assert metadata["boxes"] == "oriented"
    assert [(port.name, port.shape) for port in session.get_outputs()][4:] == [("corners", [2, 30, 4, 2])]
    outputs = session.run(None, {"images": images.numpy()})
    for expected, boxes, _, labels, count, corners in zip(model(images), *outputs):
        assert labels[:count].tolist() == expected["labels"].tolist() and count > 10
        np.testing.assert_allclose(corners[:count], expected["corners"], atol=0.02)
        np.testing.assert_array_equal(boxes, enclosing(corners.reshape(-1, 8)))

    export_onnx(model, tmp_path / "raw.onnx", (90, 60), nms=False)
    boxes, _, corners = open_session(tmp_path / "raw.onnx")[0].run(None, {"images": images[:1].numpy()})
    np.testing.assert_array_equal(boxes[0], enclosing(corners.reshape(-1, 8)))
    assert np.abs(corners[0] - outputs[4][0, 0]).max(axis=(1, 2)).min() < 0.02


def test_the_graphs_iou_is_exact_even_where_edges_coincide():
    upright = [[x, y, x + 9, y, x + 9, y + 6, x, y + 6] for x in (0, 4, 9) for y in (0, 3, 6)]
    rows = torch.tensor(np.concatenate([rectangles(40, spread=20), upright])).float()
    found = torch.stack([iou_with(row.view(4, 2), rows.view(-1, 4, 2)) for row in rows])
    torch.testing.assert_close(found, iou(rows, rows), atol=1e-5, rtol=0)


def test_trimodal(fusedet, make_run, stacks, tmp_path):
    run = make_run("trimodal-b0", modalities=("rgb", "thermal", "event"))
    fusedet("export", run, "--out", tmp_path, "--frame", "90x60", "--max-detections", 10)
    session, metadata = open_session(tmp_path / "model.onnx")
    image = open_dataset(stacks, "val")[0][0]
    boxes, scores, labels, count = (array[0] for array in session.run(None, {"images": image[None].numpy()}))
    assert_same(run, image, metadata, boxes[:count], scores[:count], labels[:count], 1)
    with pytest.raises(ValueError, match="only CMEE-Det exports without NMS"):
        fusedet("export", run, "--frame", "90x60", "--no-nms")
    with pytest.raises(ValueError, match="--frame WIDTHxHEIGHT"):
        fusedet("export", run)


@pytest.mark.parametrize("boxes", ["horizontal", "oriented"])
def test_a_frame_with_no_detection(make_run, tmp_path, boxes):
    model = load_model(make_run("cmee-n", modalities=("thermal",), size=64, width=1 / 16, boxes=boxes))
    model.score_threshold = 1.0
    export_onnx(model, tmp_path / "model.onnx", (64, 32))
    outputs = open_session(tmp_path / "model.onnx")[0].run(None, {"images": np.zeros((1, 1, 32, 64), np.float32)})
    assert len(outputs) >= 4 and not any(output.any() for output in outputs)


@pytest.mark.parametrize("fault", ["network", "nms"])
def test_a_graph_that_disagrees_is_not_written(make_run, tmp_path, monkeypatch, fault):
    model = load_model(make_run("cmee-n", modalities=("thermal",), size=64))
    if fault == "network":
        monkeypatch.setattr(model, "normalise", lambda batch: batch + float(torch.jit.is_tracing()))
    else:
        suppress = cmee.suppress_for_onnx
        monkeypatch.setattr(cmee, "suppress_for_onnx", lambda boxes, *rest: suppress(boxes + 1, *rest))
    with pytest.raises(ValueError, match="onnxruntime disagrees"):
        export_onnx(model, tmp_path / "model.onnx", (64, 32))
    assert not list(tmp_path.iterdir())


def test_a_crowded_frame_loses_no_object_in_pytorch_or_in_the_graph(tmp_path):
    """206 objects with 30 near-equal candidates each, so that the weakest objects' best rank past 6,000."""
    corners = torch.cartesian_prod(torch.arange(15.0), torch.arange(15.0))[:206] * 40
    boxes = torch.cat([corners, corners + 30], dim=1).repeat_interleave(30, dim=0)[None]
    scores = torch.linspace(0.99, 0.5, boxes.shape[1])[None, :, None]
    model = create_model("cmee-n", 1, width=1 / 64).eval()
    model.decode = lambda pixels: (boxes + 0 * pixels.mean(), scores + 0 * pixels.mean())
    assert len(model([torch.rand(4, 640, 640)])[0]["boxes"]) == 206
    export_onnx(model, tmp_path / "model.onnx", (640, 640))
    outputs = open_session(tmp_path / "model.onnx")[0].run(None, {"images": np.zeros((1, 4, 640, 640), np.float32)})
    assert outputs[3].tolist() == [206]
