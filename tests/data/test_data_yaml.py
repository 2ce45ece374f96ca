"""A data YAML's `train`, `val` and `test` decide which frames are read."""

import shutil

import pytest

from fusedet.data import open_dataset, open_splits
from tests.data.builders import BOX, assert_frame, coco, noise, pairs, refused, voc, write, yolo_set

NAMES = "\nnames: [person, car]\n"


@pytest.fixture
def root(tmp_path):
    return yolo_set(tmp_path / "set", {"train": "abc", "val": "de", "test": "f", "night": "gh"})


def stems(path, **options):
    return ["".join(side.stems) for side in open_splits(path, **options)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: visible/train\nval: visible/test", ["abc", "f"]),
        ("train: visible/train\nval:\ntest: visible/night", ["abc", "gh"]),
        ("train: visible/train\nval: visible/val\ntest: /gone/test", ["abc", "de"]),
        ("train: visible/train\nval: null", ["ab", "c"]),
        ("train: [visible/train, visible/val]\nvalid: infrared/night/", ["abcde", "gh"]),
        ("path: ROOT\ntrain: [visible/night, some.txt]\nval: visible\\val", ["acgh", "de"]),
        ("train: some.txt\nval: ROOT/visible/night", ["ac", "gh"]),
        ("train: stems.txt\nval: visible/night", ["bd", "gh"]),
        ("train: ../visible/night\nval: ../visible/test", ["gh", "f"]),
        ("path: /elsewhere/set\ntrain: visible/night\nval: visible/test", ["gh", "f"]),
        ("train: C:\\data\\set\\visible\\night\nval: C:\\data\\set\\visible\\test", ["gh", "f"]),
        ("train: visible/night\ntrain_ir: infrared/night\nval_rgb: visible/test", ["gh", "f"]),
    ],
)
@pytest.mark.parametrize("given", ["set/data.yaml", "set", "."])
def test_forms(root, text, expected, given):
    write(root / "some.txt", f"./visible/train/a.png\r\n{root}/visible/train/c.png\r\n")
    write(root / "stems.txt", "b\nd\n")
    write(root / "data.yaml", text.replace("ROOT", str(root)) + NAMES)
    assert stems(root.parent / given) == expected
    assert_frame(open_splits(root.parent / given)[0], 0, int(expected[0] == "bd"), "car")


def test_the_set_beside_the_file_is_not_taken_for_the_one_it_names(root, tmp_path):
    other = yolo_set(tmp_path / "other", {"train": "xy", "val": "z"})
    file = write(root / "data.yaml", f"train: {other}/visible/train\nval: {other}/visible/val")
    assert stems(file) == ["xy", "z"]
    assert open_dataset(file, "val").classes == ["person", "car"]
    refused(write(file, "path: /gone\ntrain: visible/train"), "`train` names /gone/visible/train")
    refused(write(file, "path: /gone" + NAMES), "`path` names /gone")
    refused(write(file, "train: visible/train\nval: visible/day").parent, f"`val` names {root}/visible/day")


def test_a_folder_whose_yaml_is_another_machines(root):
    write(root / "data.yaml", "train: /mnt/copy/visible/night\nval: /mnt/copy/visible/test")
    assert stems(root) == ["gh", "f"]


def test_yamls_that_disagree_are_refused(root):
    write(root / "rgb.yaml", "train: visible/train\nval: visible/test")
    write(root / "ir.yaml", "train: infrared/train\nval: infrared/test\ntest: infrared/night")
    assert stems(root) == ["abc", "f"]
    file = write(root / "ir.yaml", "train: infrared/train\nval: infrared/night")
    refused(root, f"{file} and {root}/rgb.yaml give different splits")
    assert stems(file) == ["abc", "gh"]


@pytest.mark.parametrize("thermal", ["visible/train", "./labels/../visible/train", "link", "list.txt"])
def test_one_folder_for_both_sensors_is_refused(root, thermal):
    (root / "link").symlink_to(root / "visible/train")
    write(root / "list.txt", "visible/train/b.png")
    refused(write(root / "data.yaml", f"train: visible/train\ntrain_ir: {thermal}"), "both the RGB and the thermal")


@pytest.mark.parametrize(
    "text",
    [
        "%YAML:1.0\n---\nH: !!opencv-matrix\n   rows: 3\n",
        "camera: caf\xe9".encode("latin-1"),
        "a: 1\n---\nb: 2\n",
        "train:\n  epochs: 3\nval: true\nmean_rgb: [1, 2, 3]\n",
        "data: [" + "0.123456, " * 120_000 + "]",
    ],
    ids=["opencv", "latin-1", "documents", "trainer", "large"],
)
def test_unrelated_yaml_is_no_obstacle(root, text, caplog):
    write(root / "other.yaml", text)
    assert stems(root) == ["abc", "de"]
    assert not caplog.text


def test_a_data_yaml_that_cannot_be_read_is_not_passed_over(root):
    write(root / "data.yaml", "train: visible/night".encode("utf-16"))
    refused(root, "data.yaml: not UTF-8")


@pytest.mark.parametrize(
    ("visible", "infrared", "labels", "text"),
    [
        ("images/a/{}.png", "image/a/{}.png", "labels/a/{}.txt", "train: images/a\ntrain_ir: image/a"),
        ("a_rgb/images/{}.png", "a_ir/images/{}.png", "a_rgb/labels/{}.txt", "train: a_rgb/images"),
        ("images/visible/{}.png", "images/infrared/{}.png", "labels/{}.txt", "train: images/visible"),
        ("images/visible/{}.png", "images/infrared/{}.png", "labels/{}.txt", "train: images"),
        ("images/{}_co.png", "images/{}_ir.png", "labels/{}.txt", "train: images"),
        ("images/{}_co.png", "images/{}_ir.png", "labels/{}.txt", "train: list.txt"),
        ("a/{}_RGB.png", "b/{}_PreviewData.png", "a/{}_RGB.txt", "train_rgb: a\ntrain_ir: b"),
    ],
)
def test_the_twin_is_found_or_named(tmp_path, visible, infrared, labels, text):
    write(pairs(tmp_path, "xy", visible, infrared, labels) / "list.txt", "\n".join(map(visible.format, "xy")))
    dataset = open_dataset(write(tmp_path / "data.yaml", text + NAMES), "train")
    assert (dataset.stems, dataset.problems) == (["x", "y"], [])
    assert_frame(dataset, 1, 1, "car")


def test_a_split_without_its_twin_is_refused(root):
    shutil.rmtree(root / "infrared/night")
    refused(write(root / "data.yaml", "train: visible/train\nval: visible/night"), "no thermal twin")


def test_stems_that_repeat_between_folders(tmp_path):
    for flight in ("east", "west"):
        pairs(tmp_path / flight, "12")
    write(tmp_path / "west/labels/2.txt", "0 0.5 0.5 0.5 0.5")
    dataset = open_dataset(write(tmp_path / "data.yaml", "train: [east/visible, west/visible]" + NAMES), "train")
    assert dataset.stems == ["east_1", "east_2", "west_1", "west_2"]
    assert_frame(dataset, 1, 1, "car")
    assert_frame(dataset, 3, 1, "person")


@pytest.mark.parametrize("second_key", ["", "\nval_ir: infrared/test"])
@pytest.mark.parametrize(("name", "content"), [("Annotations/f.xml", voc(("car", BOX))), ("test.json", coco("f"))])
def test_other_label_formats(root, name, content, second_key):
    shutil.rmtree(root / "labels")
    write(root / name, content)
    write(root / "infrared/test/f.png", noise(16, 20) * 0 + 200)  # the boxes are in the RGB image's pixels
    assert_frame(open_dataset(write(root / "data.yaml", "val: visible/test" + second_key), "val"), 0, 0, "car")


def test_labels_are_neither_borrowed_nor_passed_over(tmp_path):
    pairs(pairs(tmp_path, "a") / "more/x", "a", labels=None)
    file = write(tmp_path / "data.yaml", "train: visible\nval: more/x/visible" + NAMES)
    refused(file, "found no labels for the split 'val'", "val")
    write(tmp_path / "more/x/Annotations/a.xml", voc(("car", BOX)))
    refused(file, "names sets of different layouts")
    (tmp_path / "more/x/infrared").rename(tmp_path / "more/x/heat")
    refused(write(file, "train: visible\nval: more/x/visible\nval_ir: more/x/heat"), "its labels aren't yolo")


def test_stacked_frames(tmp_path):
    for split in ("day", "night"):
        write(tmp_path / f"images/{split}/{split}.npy", noise(8, 8, 5))
        write(tmp_path / f"labels/{split}/{split}.txt", "0 0.5 0.5 0.5 0.5")
    assert stems(write(tmp_path / "data.yaml", "train: images/night\nval: images/day")) == ["night", "day"]


def test_a_folder_never_opens_the_set_in_the_working_directory(root, tmp_path, monkeypatch):
    other = yolo_set(tmp_path / "other/new", {"train": "xy", "val": "z"}).parent
    write(other / "data.yaml", "train: visible/train\nval: visible/val")
    monkeypatch.chdir(root)
    assert stems(other) == ["xy", "z"]


def test_a_copy_whose_yaml_names_the_original_is_refused(root, tmp_path):
    copy = yolo_set(tmp_path / "copy", {"train": "xy", "val": "z"})
    file = write(copy / "data.yaml", f"path: {root}\ntrain: visible/train\nval: visible/val")
    refused(copy, f"but {copy}/visible/train lies beside it")
    assert stems(file) == ["abc", "de"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: visible/train\nval: /mnt/FLIR/visible/val", "`val` names /mnt/FLIR"),
        ("train: /mnt/LLVIP/visible/train\nval: /mnt/FLIR/visible/val", "folders of several sets"),
        ("rgb_train: visible/train\nrgb_val: visible/test", "`rgb_train` isn't read"),
        ("train: visible/train\nval_images: visible/test", "`val_images` isn't read"),
        ("base: &b {train: visible/night}\n<<: *b", "`<<` isn't read"),
        ("train: visible/train\nval: visible/val\nkpt_shape: [4, 2]", "keypoints"),
    ],
)
def test_what_cannot_be_followed_is_refused(root, text, message):
    write(root / "data.yaml", text + NAMES)
    refused(root, message)


def test_another_machines_lists_where_each_split_numbers_from_one(tmp_path):
    yolo_set(tmp_path, {"train": "123", "val": "12"})
    write(tmp_path / "a.txt", "/o/visible/train/1.png\n/o/visible/train/3.png")
    write(tmp_path / "b.txt", "/o/visible/val/1.png")
    sides = open_splits(write(tmp_path / "data.yaml", "train: a.txt\nval: b.txt"))
    assert [[frame.rgb for frame in side.frames] for side in sides] == [
        [f"{tmp_path}/visible/train/{stem}.png" for stem in "13"],
        [f"{tmp_path}/visible/val/1.png"],
    ]


def test_kaists_list_lines_in_a_yaml(tmp_path):
    for video in ("set00/V000", "set06/V000"):
        places = (f"images/{video}/visible/{{}}.png", f"images/{video}/lwir/{{}}.png", f"annotations/{video}/{{}}.txt")
        pairs(tmp_path, ["I00001", "I00002"], *places, content="% bbGt version=3\nperson 10 8 20 16 0 0 0 0 0 0 0")
    write(tmp_path / "a.txt", "set00/V000/I00002")
    assert open_dataset(write(tmp_path / "data.yaml", "train: a.txt\nval: a.txt")).stems == ["set00_V000_I00002"]


@pytest.mark.parametrize("text", ["names: [cam0, cam1]", "names: {left: a}", "train:\n  lr: !!float 1\n"])
def test_other_yaml_beside_the_sets_own(root, text):
    write(root / "data.yaml", "train: visible/train\nval: visible/test" + NAMES)
    write(root / "rig.yaml", text)
    assert stems(root) == ["abc", "f"] and open_dataset(root).classes == ["person", "car"]
