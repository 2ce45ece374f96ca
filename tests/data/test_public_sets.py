"""Each public set's layout and known faults, rebuilt in miniature."""

from pathlib import Path

import numpy as np
import pytest

from fusedet.data import open_dataset, open_splits
from tests.data.builders import BOX, YOLO_BOX, assert_frame, noise, pairs, rgb, thermal, voc, write

MSRS = Path(__file__).parents[3] / "shared/data/msrs"


def bordered(pixels):
    return np.pad(pixels, [(100, 100), (100, 100), (0, 0)][: pixels.ndim], constant_values=255)


@pytest.fixture
def dronevehicle(tmp_path):
    for number, stem in enumerate(["00001", "00002"]):
        write(tmp_path / f"val/valimg/{stem}.jpg", bordered(rgb(number, (640, 512))))
        heat = thermal(number, (640, 512))
        write(tmp_path / f"val/valimgr/{stem}.jpg", bordered(np.dstack([heat] * 3) if number else heat))
        write(tmp_path / f"val/vallabel/{stem}.xml", voc(("bus", [110, 108, 130, 124])))
    objects = [
        ("feright car", [90, 150, 150, 120, 170, 160, 110, 190]),
        ("feright_car", [700, 600, 760, 640]),
        ("feright", [200, 200, 210, 210]),
        ("truvk", [300, 300, 310, 310]),
        ("*", [400, 400, 410, 410]),
        ("car", [500, 500]),
        ("van", [10, 10, 90, 90]),
    ]
    write(tmp_path / "val/vallabelr/00001.xml", voc(*objects))
    write(tmp_path / "val/vallabelr/00002.xml", voc(*[("car", [110, 108, 130, 124])] * 206))
    write(tmp_path / "val/vallabelr/00003.xml", voc())
    return tmp_path


def test_dronevehicle(dronevehicle, caplog):
    dataset = open_dataset(dronevehicle, "val")
    assert dataset.classes == ["car", "truck", "bus", "van", "freight car"]
    image, target = dataset[0]
    assert image.shape == (4, 512, 640)
    assert image.max() < 0.9
    assert target["labels"].tolist() == [4, 4, 4, 1]
    assert target["boxes"][:2].tolist() == [[0, 20, 70, 90], [600, 500, 640, 512]]
    assert len(dataset[1][1]["labels"]) == 206
    for announced in ("'*'", "only a point", "no area", "00003.xml"):
        assert announced in caplog.text


def test_dronevehicle_rgb_labels(dronevehicle):
    dataset = open_dataset(dronevehicle, "val", labels="rgb")
    assert dataset[1][1]["boxes"].tolist() == [BOX]
    assert dataset[1][1]["labels"].tolist() == [2]


def test_dronevehicle_truncated_jpeg(dronevehicle, caplog):
    file = write(dronevehicle / "val/valimg/00001.jpg", bordered(noise(512, 640, 3)))
    whole = open_dataset(dronevehicle, "val")[0][0]
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    assert open_dataset(dronevehicle, "val")[0][0][:, :300].equal(whole[:, :300])
    assert f"truncated JPEGs, read as far as they go (1): {file}" in caplog.text


def test_llvip(tmp_path):
    for number, (split, stem) in enumerate([("train", "010001"), ("train", "010002"), ("test", "190001")]):
        write(tmp_path / f"LLVIP/visible/{split}/{stem}.jpg", rgb(number))
        write(tmp_path / f"LLVIP/infrared/{split}/{stem}.jpg", np.dstack([thermal(number)] * 3))
        write(tmp_path / f"LLVIP/Annotations/{stem}.xml", voc(("person", BOX), ("person", [5, 5, 5, 9])))
    write(tmp_path / "LLVIP/Annotations/010002.xml", "")
    train, val = open_splits(tmp_path)
    assert (train.classes, train.stems, val.stems) == (["person"], ["010001", "010002"], ["190001"])
    assert_frame(val, 0, 2, "person")
    assert not len(train[1][1]["labels"])
    assert {problem.kind for problem in train.problems} == {"boxes with no area inside the image, left out"}


def test_dvtod(tmp_path):
    root = tmp_path / "DVTOD dataset"
    for split in ("train", "val"):
        write(root / f"vis1/images/{split}/1.jpg", rgb(1, (96, 54)))
        write(root / f"ir1/images/{split}/1.jpg", thermal(1, (40, 32)))
        for sensor in ("vis1", "ir1"):
            write(root / f"{sensor}/labels/{split}/1.txt", f"2 {YOLO_BOX}")
    dataset = open_dataset(root, "val")
    assert (dataset.classes, dataset[0][0].shape) == (["person", "car", "bicycle"], (4, 54, 96))
    assert_frame(dataset, 0, 1, "bicycle", [24, 13.5, 72, 40.5])
    assert "not registered" in dataset.problems[0].kind


def test_m3fd_xml(tmp_path):
    for number, size in enumerate([(40, 32), (64, 48)]):
        write(tmp_path / f"Vis/0000{number}.png", rgb(number, size))
        write(tmp_path / f"Ir/0000{number}.png", thermal(number, size))
        write(tmp_path / f"Annotation/0000{number}.xml", voc(("Lamp", BOX)))
    dataset = open_dataset(tmp_path, "all")
    assert dataset.classes == ["People", "Car", "Bus", "Motorcycle", "Lamp", "Truck"]
    assert dataset[1][0].shape == (4, 48, 64)
    assert_frame(dataset, 1, 1, "Lamp")
    assert_frame(open_dataset(tmp_path, "all", classes=["lamp", "People"]), 0, 0, "lamp")


def test_m3fd_yolo(tmp_path, caplog):
    for number in range(3):
        write(tmp_path / f"vi/0000{number}.png", rgb(number))
        write(tmp_path / f"ir/0000{number}.png", thermal(number))
        write(tmp_path / f"labels/0000{number}.txt", f"1 {YOLO_BOX}")
    write(tmp_path / "meta/train.txt", "00000.png\n")
    write(tmp_path / "meta/val.txt", "00002\n")
    train, val = open_splits(tmp_path, classes=["People", "Car"])
    assert (train.stems, val.stems) == (["00000"], ["00002"])
    assert_frame(val, 0, 2, "Car")
    assert "in no split's list, left out (1)" in caplog.text


def test_flir_aligned(tmp_path):
    root = tmp_path / "align"
    for number, split in enumerate(["train", "validation"]):
        stem = f"FLIR_0000{number}"
        write(root / f"JPEGImages/{stem}_RGB.jpg", rgb(number, (80, 64)))
        write(root / f"JPEGImages/{stem}_PreviewData.jpeg", thermal(number))
        write(root / f"Annotations/{stem}_PreviewData.xml", voc(("bicycle", BOX), ("dog", BOX)))
        write(root / f"Annotations/{stem}_mask.jpg", thermal())
        write(root / f"align_{split}.txt", f"{stem}_PreviewData\n")
    dataset = open_dataset(tmp_path, "val")
    assert (dataset.classes, dataset.stems) == (["person", "car", "bicycle"], ["FLIR_00001"])
    assert_frame(dataset, 0, 1, "bicycle", [2 * value for value in BOX])
    assert_frame(open_dataset(root, "train", classes=["dog"]), 0, 0, "dog", [2 * value for value in BOX])


def test_rtdod(tmp_path):
    for number, (split, name) in enumerate([("train", "person"), ("test", "boat")]):
        write(tmp_path / f"rgb/{number}.jpg", rgb(number))
        write(tmp_path / f"trm/{number}.jpg", thermal(number))
        write(tmp_path / f"Annotations/{number}.xml", voc((name, BOX)))
        write(tmp_path / f"ImageSets/Main/{split}.txt", f"{number}\n")
    train, val = open_splits(tmp_path)
    assert train.classes == val.classes == ["boat", "person"]
    assert_frame(val, 0, 1, "boat")


@pytest.mark.parametrize(("side", "folds"), [(512, "."), (1024, "Annotations1024")])
def test_vedai(tmp_path, side, folds):
    for number in range(2):
        write(tmp_path / f"Vehicules{side}/0000000{number}_co.png", rgb(number))
        write(tmp_path / f"Vehicules{side}/0000000{number}_ir.png", thermal(number))
        rows = [f"20.0 16.0 -1.5 {code} 1 0 10 28 30 12 10 8 22 24" for code in (11, 7)]
        write(tmp_path / f"Annotations{side}/0000000{number}.txt", "\n".join(rows))
        write(tmp_path / folds / f"fold0{number + 1}.txt", f"0000000{number}\n")
        write(tmp_path / folds / f"fold0{number + 1}test.txt", f"0000000{1 - number}\n")
    train, val = open_splits(tmp_path)
    assert (train.stems, len(train.classes)) == (["00000000"], 9)
    assert_frame(val, 0, 1, "pickup")
    assert_frame(open_dataset(tmp_path, "test", fold=2, classes=["7"]), 0, 0, "7")
    with pytest.raises(ValueError, match="fold 3"):
        open_dataset(tmp_path, "test", fold=3)


def test_trimodal(tmp_path):
    frames = {stem: noise(31, 39, 5, seed=n) for n, stem in enumerate(["frame_1", "nframe_1"])}
    for stem, frame in frames.items():
        write(tmp_path / f"images/{stem}.npy", frame)
    write(tmp_path / "labels/frame_1.txt", f"0 {YOLO_BOX}")
    dataset = open_dataset(tmp_path, "all")
    assert (dataset.classes, dataset.modalities) == (["vehicle"], ("rgb", "thermal", "event"))
    assert [len(target["labels"]) for _, target in dataset] == [1, 0]
    for options, order in (({}, [0, 1, 2, 3, 4]), ({"bgr": True}, [2, 1, 0, 3, 4])):
        image, _ = open_dataset(tmp_path, "all", **options)[1]
        np.testing.assert_allclose(image.permute(1, 2, 0) * 255, frames["nframe_1"][..., order], atol=1e-4)


KAIST_BOXES = [("person", "10 8 20 16"), ("people", "1 2 3 4"), ("person?", "2 2 3 4"), ("cyclist", "3 2 3 4")]
KAIST_TEXT = "% bbGt version=3\n" + "".join(f"{name} {box} 0 0 0 0 0 0 0\n" for name, box in KAIST_BOXES)
KAIST_XML = "<annotation>{}</annotation>".format(
    "".join(
        "<object><name>{}</name><bndbox><x>{}</x><y>{}</y><w>{}</w><h>{}</h></bndbox></object>".format(
            name, *box.split()
        )
        for name, box in KAIST_BOXES
    )
)


def kaist_tree(root, labels, content):
    for video in ("set00/V000", "set00/V001", "set06/V000"):
        images = (f"images/{video}/{sensor}/{{}}.png" for sensor in ("visible", "lwir"))
        pairs(root, ["I00000", "I00001"], *images, labels and labels.replace("VIDEO", video), content)
    return root


@pytest.mark.parametrize(
    ("labels", "content"),
    [
        ("annotations/VIDEO/{}.txt", KAIST_TEXT),
        ("annotations-xml-new/VIDEO/{}.xml", KAIST_XML),
        ("annotations/VIDEO/lwir/{}.txt", KAIST_TEXT),
    ],
)
def test_kaist_tree(tmp_path, labels, content):
    kaist_tree(tmp_path, labels, content)
    (tmp_path / labels.replace("VIDEO", "set00/V001").format("I00000")).unlink()
    train, val = open_splits(tmp_path)
    assert train.stems == ["set00_V000_I00000", "set00_V000_I00001", "set00_V001_I00001"]
    assert (val.stems, val.classes) == (["set06_V000_I00000", "set06_V000_I00001"], ["person"])
    assert_frame(train, 2, 1, "person")
    assert val.frames[0].crowds.tolist() == [[x, 2, x + 3, 6, 0] for x in (1, 2, 3)]
    assert open_dataset(tmp_path, "val", classes=["person", "cyclist"])[0][1]["labels"].tolist() == [0, 1]
    file = write(tmp_path / "one.yaml", "train: images/set00/V001\nval: images/set06")
    assert [side.stems for side in open_splits(file)] == [["set00_V001_I00001"], val.stems]


@pytest.mark.parametrize("flattened", [False, True])
def test_kaist_json_gives_the_test_frames(tmp_path, flattened):
    if flattened:
        pairs(tmp_path, ["set06_V000_I00000", "set06_V000_I00001"], labels=None)
    else:
        kaist_tree(tmp_path, "annotations/VIDEO/{}.txt", KAIST_TEXT)
    boxes = [{"bbox": [10, 8, 20, 16], "ignore": 0}, {"bbox": [1, 2, 3, 4], "ignore": 1}]
    content = {
        "images": [{"id": 0, "im_name": "set06/V000/I00001", "width": 40, "height": 32}],
        "annotations": [{"id": n, "image_id": 0, "category_id": 1, **box} for n, box in enumerate(boxes)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["__ignore__", "person", "people"])],
    }
    write(tmp_path / ("test.json" if flattened else "KAIST_annotation.json"), content)
    dataset = open_dataset(tmp_path, "test")
    assert (dataset.stems, dataset.classes) == (["set06_V000_I00001"], ["person"])
    assert_frame(dataset, 0, 1, "person")
    assert dataset.frames[0].crowds.tolist() == [[1, 2, 4, 6, 0]]


@pytest.mark.skipif(not MSRS.is_dir(), reason="the MSRS pairs aren't beside the checkout")
def test_msrs():
    train, val = open_splits(MSRS)
    assert (len(train), len(val), val[0][0].shape) == (271, 90, (4, 240, 320))
    labels = np.concatenate([frame.objects[:, 4] for frame in train.frames + val.frames]).astype(int)
    assert dict(zip(train.classes, np.bincount(labels))) == {"person": 893, "bicycle": 127, "car": 461}
