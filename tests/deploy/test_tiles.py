import json
import math

import numpy as np
import pytest
import shapely
import torch
from PIL import Image

from fusedet import load_model, open_dataset
from fusedet.boxes import as_kind, corners_of, cropped, from_rows, iou, mapped, rows_of
from fusedet.data.planes import to_image
from fusedet.evaluation import evaluate
from fusedet.prediction.scenes import Scene, Window
from fusedet.prediction.tiles import Tiling
from tests.data.builders import noise, write

SIZE, TILING = (500, 700), Tiling(200)


def seen_in_tiles(objects, labels, rng, error=0.0):
    """What a detector finds in each tile: every object, however little of it shows, with the fragments as sure."""
    for window in TILING.windows(SIZE):
        parts, shares = cropped(objects, np.tile(window, (len(objects), 1)).astype(float))
        seen = shares > 0
        rows = parts[seen] - np.tile(window[:2], parts.shape[1] // 2)
        rows += np.tile(rng.uniform(-error, error, (len(rows), 2)), parts.shape[1] // 2)
        scores = torch.tensor(rng.uniform(0.5, 1, len(rows))).float()
        yield from_rows(torch.tensor(rows).float()) | {"labels": torch.tensor(labels[seen]), "scores": scores}


def scattered(rng, kind, longest):
    """Objects that may touch but don't overlap."""
    kept = []
    for _ in range(150):
        half, angle = rng.uniform(8, longest) * np.array([1, rng.uniform(0.4, 1)]) / 2, rng.uniform(0, math.pi)
        cos, sin = (math.cos(angle), math.sin(angle)) if kind == "oriented" else (1, 0)
        x, y = rng.uniform(0, SIZE[::-1])
        [row] = mapped(as_kind(np.array([[*-half, *half]]), kind), np.array([[[cos, -sin, x], [sin, cos, y]]]))
        inside = shapely.box(0, 0, *SIZE[::-1]).contains(shapely.Polygon(corners_of(row)))
        if inside and not (kept and iou(row[None], np.array(kept)).any()):
            kept.append(row)
    return np.array(kept)


@pytest.mark.parametrize("kind", ["horizontal", "oriented"])
@pytest.mark.parametrize("longest", [40, 150, 400])
@pytest.mark.parametrize("error", [0, 0.7])
def test_each_object_is_found_once_and_whole(kind, longest, error):
    rng = np.random.default_rng(longest)
    objects = scattered(rng, kind, longest)
    labels = rng.integers(2, size=len(objects))
    found = TILING.merged(list(seen_in_tiles(objects, labels, rng, error)), SIZE)
    overlaps = iou(objects, rows_of(found).numpy())
    assert len(found["labels"]) == len(objects) > 5
    assert overlaps.max(axis=1).min() > (0.6 if error else 0.99)
    assert found["labels"][overlaps.argmax(axis=1)].tolist() == labels.tolist()
    assert found["scores"].diff().max() <= 0
    assert shapely.is_ccw(shapely.linearrings(corners_of(rows_of(found).numpy()))).all()  # clockwise, with y down


def test_neighbours_that_one_tile_tells_apart_stay_apart():
    objects = np.array([[140, 20, 170, 80], [148, 20, 178, 80]], float)
    found = TILING.merged(list(seen_in_tiles(objects, np.zeros(2, int), np.random.default_rng(0))), SIZE)
    assert sorted(found["boxes"].tolist()) == objects.tolist()


def test_a_second_fragment_of_one_object_is_dropped():
    found = TILING.merged(
        [
            {
                "boxes": torch.tensor(rows).float(),
                "labels": torch.zeros(len(rows)).long(),
                "scores": torch.tensor(scores),
            }
            for rows, scores in (([[105, 20, 200, 80], [105, 35, 200, 80]], [0.9, 0.4]), ([[5, 20, 140, 80]], [0.8]))
        ],
        (200, 300),
    )
    assert (found["boxes"].tolist(), found["scores"].tolist()) == ([[105, 20, 240, 80]], [pytest.approx(0.9)])


@pytest.mark.parametrize("width", [4, 8])
def test_empty_tiles_merge_to_nothing(width):
    found = TILING.merged(list(seen_in_tiles(np.zeros((0, width)), np.zeros(0, int), np.random.default_rng(0))), SIZE)
    assert (rows_of(found).shape, found["labels"].dtype, len(found["scores"])) == ((0, width), torch.long, 0)


@pytest.mark.parametrize("size", [(1, 1), (200, 200), (120, 201), (1000, 351)])
def test_tiles_cover_the_frame_and_overlap(size):
    windows = TILING.windows(size)
    assert {(w.bottom - w.top, w.right - w.left) for w in windows} == {(min(size[0], 200), min(size[1], 200))}
    assert (windows[0][:2], windows[-1][2:]) == ((0, 0), size[::-1])
    assert all(np.diff(sorted({w[axis] for w in windows})).max(initial=0) <= 150 for axis in (0, 1))


@pytest.mark.parametrize("thermal", [(45, 61), (17, 23), (100, 150)])
def test_a_part_of_a_scene_is_that_part_of_the_whole(thermal):
    planes = {"rgb": noise(45, 61, 3), "thermal": noise(*thermal, 1, seed=1).astype(np.uint16) * 200}
    lazy, whole = (scene.shifted(5) for scene in (Scene.of_planes(planes), Scene.of_image(to_image(planes))))
    for window in (Window(0, 0, 61, 45), Window(20, 11, 40, 30), Window(50, 40, 61, 45), Window(0, 0, 3, 3)):
        torch.testing.assert_close(lazy.cut(window), whole.image()[(..., *window.slices)], atol=2e-5, rtol=0)


def test_a_large_frame_is_never_whole_in_floats(fusedet, make_run, tmp_path, monkeypatch):
    cuts, of_planes = [], Scene.of_planes

    def watched(planes):
        scene = of_planes(planes)
        return Scene(scene.size, lambda window: cuts.append(window) or scene.cut(window))

    monkeypatch.setattr(Scene, "of_planes", watched)
    run = make_run("cmee-n", size=128, width=1 / 16, boxes="oriented")
    files = write(tmp_path / "a.bmp", noise(100, 2500, 3)), write(tmp_path / "b.bmp", noise(20, 500))
    fusedet("predict", run, *files, "--out", tmp_path, "--tile", "--max-detections", 3)
    assert 0 < max(window.right - window.left for window in cuts) <= 512
    saved = json.loads((tmp_path / "predictions.json").read_text())
    assert max(row["corners"][0][0] for row in saved["annotations"]) > 2300
    assert Image.open(tmp_path / "pictures/a.jpg").size == (2 * 1250 + 4, 50)
    with pytest.raises(ValueError, match="doesn't go with --tile"):
        fusedet("predict", run, *files, "--out", tmp_path / "other", "--tile", "--heat-maps")


class BrightSpots(torch.nn.Module):
    """Boxes what is bright in thermal."""

    size = 32

    def forward(self, images):
        assert {image.shape for image in images} == {(4, 32, 32)}
        spots = [image[3].nonzero().flip(1) for image in images]
        boxes = [torch.cat([s.amin(0), s.amax(0) + 1])[None].float() if len(s) else torch.zeros(0, 4) for s in spots]
        return [{"boxes": b, "labels": torch.zeros(len(b)).long(), "scores": torch.ones(len(b))} for b in boxes]


def test_evaluation_in_tiles_finds_an_object_larger_than_a_tile(tmp_path):
    thermal = np.zeros((80, 100), np.uint8)
    thermal[20:60, 10:70] = 255
    write(tmp_path / "infrared/val/a.png", thermal)
    write(tmp_path / "visible/val/a.png", noise(80, 100, 3))
    write(tmp_path / "labels/val/a.txt", "0 0.4 0.5 0.6 0.5\n")
    scores = evaluate(BrightSpots(), open_dataset(tmp_path, "val"), tile=True, blank="rgb", shift=2)
    assert (scores.map, scores.confusion) == (1, [[1, 0], [0, 0]])


def test_tiles_need_a_size_and_a_sound_overlap(run):
    with pytest.raises(ValueError, match="give --size"):
        Tiling.of(torch.nn.Identity())
    with pytest.raises(ValueError, match="from 0.1 to 0.75, got 25"):
        Tiling.of(load_model(run), 25)
