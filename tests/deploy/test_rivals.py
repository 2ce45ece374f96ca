import json
from pathlib import Path

import numpy as np
import pytest

from tests.data.builders import noise, voc, write

KAIST = Path("/work/shared/data/kaist")
PERSON, CAR = [4, 4, 10, 20], [20, 8, 16, 10]


def labels(stems=("a", "b"), ids=(10, 20), categories=(3, 7)):
    images = [{"id": n, "file_name": f"{stem}.png", "width": 48, "height": 32} for n, stem in zip(ids, stems)]
    names = [{"id": n, "name": name} for n, name in zip(categories, ("person", "car"))]
    return {"images": images, "categories": names, "annotations": rows(ids, categories, score=None)}


def rows(ids, categories, **more):
    """A person in the first image, and a car in the second."""
    triples = zip(ids, categories, (PERSON, CAR))
    return [{"image_id": i, "category_id": c, "bbox": box, "score": 0.9} | more for i, c, box in triples]


@pytest.fixture
def scored(fusedet, tmp_path):
    def run(detections, data, *flags):
        path = detections if isinstance(detections, Path) else write(tmp_path / "found.json", detections)
        data = data if isinstance(data, Path) else write(tmp_path / "labels.json", data)
        fusedet("eval", path, data, "--out", tmp_path / "out", "--overwrite", *flags)
        return json.loads((tmp_path / "out/scores.json").read_text())

    return run


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """They take longer than all else here."""
    if "picture" not in request.node.name:
        monkeypatch.setattr("fusedet.evaluation.plots._PICTURES", {})


@pytest.fixture
def folder(tmp_path):
    for stem, line in (
        ("007", f"0 {9 / 48} {14 / 32} {10 / 48} {20 / 32}"),
        ("b", f"1 {28 / 48} {13 / 32} {1 / 3} 0.3125"),
    ):
        for sensor in ("visible", "infrared"):
            write(tmp_path / f"set/{sensor}/val/{stem}.png", noise(32, 48))
        write(tmp_path / f"set/labels/val/{stem}.txt", line)
    return write(tmp_path / "set/classes.txt", "person\ncar\nbus\n").parent


@pytest.mark.skipif(not KAIST.exists(), reason="needs KAIST's test labels and MLPD's results")
def test_the_published_miss_rates_and_their_picture(scored, tmp_path):
    saved = scored(KAIST / "MLPD_result.txt", KAIST / "KAIST_annotation.json", "--rules", "kaist")
    assert saved["miss_rate"] == pytest.approx({"all": 0.0758, "day": 0.0796, "night": 0.0695}, abs=0.001)
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {
        "pr_curves.png",
        "confusion.png",
        "miss_rate.png",
    }


def test_kaists_text_counts_images_from_one(scored, tmp_path):
    images = [{"id": n, "im_name": f"set{video}/V000/I00019"} for n, video in enumerate(("06", "09"))]
    categories = [{"id": 1, "name": "person"}, {"id": 3, "name": "people"}]
    boxes = [(0, 1, 10, {}), (1, 1, 10, {}), (0, 1, 100, {"occlusion": 2}), (0, 1, 200, {"ignore": 1}), (0, 3, 300, {})]
    annotations = [{"image_id": i, "category_id": c, "bbox": [x, 10, 30, 60]} | flags for i, c, x, flags in boxes]
    content = {"images": images, "categories": categories, "annotations": annotations}
    text = write(tmp_path / "found.txt", "\ufeff1,300,10,30,60,0.9\r\n1,10,10,30,60,-0.5\r\n")
    assert scored(text, content, "--rules", "kaist")["miss_rate"] == {"all": pytest.approx(0.5), "day": 0, "night": 1}
    with pytest.raises(ValueError, match="match no image: 3"):
        scored(write(text, "3,1,1,5,5,1"), content)
    with pytest.raises(ValueError, match="line 1: expected KAIST's"):
        scored(write(text, "0 0.5 0.5 0.1 0.1"), content)


@pytest.mark.parametrize(
    "detections",
    [
        rows((10, 20), (3, 7)),
        rows(("10", 20.0), ("3", "7")),
        rows(("a", "b.png"), ("Person", "car")),
        [row | {"file_name": f"x/{stem}.jpg"} for row, stem in zip(rows((20, 10), (3, 7)), "ab")],
        labels(ids=(20, 10), categories=(7, 3)) | {"annotations": rows((20, 10), (7, 3))},
    ],
)
def test_images_and_classes_are_matched(scored, detections):
    saved = scored(detections, labels())
    assert (saved["mAP"], saved["F1"], saved["by_size"]["small"]["mAP"], saved["images"]) == (1, 1, 1, 2)


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        (rows((10, 11), (3, 7)), "1 of its 2 image ids match no image: 11"),
        (rows((10, 20), (0, 1)), "has only 3: person, 7: car.*--first-category"),
        (labels(), "has no score; labels come second"),
        (labels(stems="xy") | {"annotations": rows((10, 20), (3, 7))}, "none of them is among"),
        (rows((10, 20), (3, 7), bbox=[0.1, 0.1, 0.5, 0.5]), "look normalised"),
        (rows((10, 20), (3, 7), bbox=[1, 2, 3]), "detection 1: bbox must be"),
        (rows((10, 20), (3, 7), score=float("nan")), "expected a number"),
        (rows((10, 20), (3, 7), corners=[[1, 2], [3]]), "four points"),
        ({"mAP": 1}, "not COCO results"),
        ([[1, 2]], "expected image_id"),
    ],
)
def test_what_does_not_fit_is_refused(scored, detections, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        scored(detections, labels())
    assert not (tmp_path / "out/scores.json").exists()


def test_ids_that_could_mean_two_images(scored):
    content, detections = labels(stems="12", ids=(2, 1)), rows((1, 2), (0, 1))
    with pytest.raises(ValueError, match="--image-ids id or --image-ids stem"):
        scored(detections, content)
    assert [scored(detections, content, "--image-ids", by, "--first-category", 0)["mAP"] for by in ("stem", "id")] == [
        1,
        0,
    ]


def test_a_set_without_ids(scored, folder):
    assert scored(rows((7, "b"), (0, 1)), folder)["mAP50"] == 1
    with pytest.raises(ValueError, match="from 0 or from 1"):
        scored(rows((7, "b"), (1, 2)), folder)
    assert scored(rows((7, "b"), (1, 2)), folder, "--first-category", 1, "--stems", "b")["mAP50"] == 1
    with pytest.raises(ValueError, match="has no ids"):
        scored(rows((1, 2), (0, 1)), folder)
    assert scored([], folder)["mAP"] == 0


def test_a_set_with_coco_labels_lends_its_ids(scored, folder):
    for path in (*folder.glob("labels/val/*"), folder / "classes.txt"):
        path.unlink()
    write(folder / "val.json", labels(stems=("007", "b")))
    assert scored(rows((10, 20), (3, 7)), folder)["mAP"] == 1


def test_settings_apply_only_where_they_can(scored, fusedet, run, tmp_path):
    detections = rows((10, 20), (3, 7), score=0.0001) + rows((10,), (7,))
    assert [
        scored(detections, labels(), *flags)["mAP"] for flags in ((), ("--conf", 0.001), ("--max-detections", 1))
    ] == [0.75, 0, 0.25]
    for flags, message in (
        (("--shift", 3), "needs a model"),
        (("--bgr",), "needs a data set"),
        (("--rules", "voc"), "coco, dota"),
    ):
        with pytest.raises(ValueError, match=message):
            scored(detections, labels(), *flags)
    with pytest.raises(ValueError, match="is an input"):
        fusedet(
            "eval", tmp_path / "found.json", tmp_path / "labels.json", "--out", tmp_path / "found.json", "--overwrite"
        )
    with pytest.raises(ValueError, match="a model needs the images"):
        fusedet("eval", run, tmp_path / "labels.json")


def test_corners_in_place_of_sizes_are_pointed_out(scored, caplog):
    scored(rows((10, 20), (3, 7), bbox=[30, 20, 45, 30]), labels())
    assert "reach far outside" in caplog.text


@pytest.mark.parametrize(("boxes", "rules"), [("horizontal", "coco"), ("oriented", "dota")])
def test_our_own_predictions_score_as_the_model_does(scored, fusedet, make_run, pairs, tmp_path, boxes, rules):
    run, data = make_run("cmee-n", size=64, width=1 / 16, boxes=boxes), tmp_path / "set"
    for sensor in ("visible", "infrared"):
        (data / sensor).mkdir(parents=True)
        (data / sensor / "val").symlink_to(pairs / sensor / "val")
    options = ("--no-pictures", "--conf", 0.001, "--max-detections")
    fusedet("predict", run, pairs, "--out", tmp_path / "few", "--format", "yolo", "--nms-iou", 0.2, *options, 8)
    (data / "labels").mkdir()
    (tmp_path / "few/labels").rename(data / "labels/val")
    (tmp_path / "few/classes.txt").rename(data / "classes.txt")
    fusedet("predict", run, pairs, "--out", tmp_path, *options, 30)
    direct = scored(run, data, "--rules", rules, "--max-detections", 30)
    from_file = scored(tmp_path / "predictions.json", data, "--rules", rules)
    assert direct["oriented"] == from_file["oriented"] == (boxes == "oriented")
    assert from_file["mAP50"] == pytest.approx(direct["mAP50"]) and 0.1 < direct["mAP50"] < 1
    assert from_file["confusion"] == direct["confusion"]


def test_detections_are_in_the_pixels_of_a_bordered_file(scored, tmp_path):
    for name, pixels in (("valimg", (712, 840, 3)), ("valimgr", (712, 840))):
        write(tmp_path / f"set/val/{name}/a.jpg", np.full(pixels, 255, np.uint8))
    write(tmp_path / "set/val/vallabelr/a.xml", voc(("car", (120, 108, 136, 118))))
    assert (
        scored([{"image_id": "a", "category_id": "car", "bbox": [120, 108, 16, 10], "score": 1}], tmp_path / "set")[
            "mAP"
        ]
        == 1
    )
    content = labels(stems="xa") | {"annotations": rows((10, 20), (3, 7))}
    with pytest.raises(ValueError, match="the size 48x32, and its labels are for 640x512"):
        scored(content, tmp_path / "set")
    content["images"][1] |= {"width": 640, "height": 512}
    assert scored(content, tmp_path / "set")["mAP"] == 1


def test_turned_detections_meet_horizontal_labels_as_the_boxes_around_them(scored, folder):
    diamond = {"image_id": "b", "category_id": "car", "corners": [20, 13, 28, 8, 36, 13, 28, 18], "score": 1}
    outlined = labels() | {"annotations": rows((10, 20), (3, 7), segmentation=[[20, 8, 36, 8, 36, 18, 20, 18]])}
    for data in (folder, outlined):
        saved = scored([diamond], data)
        assert (saved["oriented"], saved["per_class"]["car"]["mAP"]) == (False, 1)
    assert scored([diamond], folder, "--boxes", "oriented")["per_class"]["car"]["mAP75"] == 0
