import pytest

from fusedet.data import open_dataset
from tests.data.builders import BOX, YOLO_BOX, assert_frame, coco, pairs, refused, rgb, thermal, voc, write, yolo_set

SPLITS = {"train": ["a", "b"], "val": ["c"]}


def write_images(root, template, names=("visible", "infrared")):
    for split, stems in SPLITS.items():
        for number, stem in enumerate(stems):
            write(root / template.format(sensor=names[0], split=split) / f"{stem}.JPG", rgb(number))
            write(root / template.format(sensor=names[1], split=split) / f"{stem}.png", thermal(number))


def write_labels(root, template, content=f"1 {YOLO_BOX}", extension="txt"):
    for split, stems in SPLITS.items():
        for stem in stems:
            write(root / template.format(split=split) / f"{stem}.{extension}", content)


def assert_splits(path, **options):
    for split, stems in SPLITS.items():
        dataset = open_dataset(path, split, **options)
        assert (dataset.stems, dataset.modalities) == (stems, ("rgb", "thermal"))
        for number in range(len(stems)):
            assert_frame(dataset, number, number, "car")


@pytest.mark.parametrize(
    ("images", "names", "labels"),
    [
        ("{sensor}/{split}", ("visible", "infrared"), "labels/{split}"),
        ("{sensor}/{split}", ("rgb", "ir"), "rgb/{split}"),
        ("{sensor}/{split}", ("vi", "ir"), "ir/{split}"),
        ("{sensor}/{split}", ("Vis", "Ir"), "Labels/{split}"),
        ("{sensor}/{split}", ("RGB", "thermal"), "labels"),
        ("{sensor}/{split}", ("images", "imagesIR"), "labels/{split}"),
        ("{split}/{sensor}", ("images", "imagesIR"), "{split}/labels"),
        ("{split}/{sensor}/images", ("visible", "infrared"), "{split}/visible/labels"),
        ("{split}/{sensor}/images", ("visible", "infrared"), "{split}/infrared/labels"),
        ("images/{sensor}/{split}", ("visible", "infrared"), "labels/visible/{split}"),
        ("images/{sensor}/{split}", ("visible", "infrared"), "labels/{split}"),
    ],
)
def test_yolo_arrangements(tmp_path, images, names, labels):
    write_images(tmp_path, images, names)
    write_labels(tmp_path, labels)
    write(tmp_path / "classes.txt", "person\ncar")
    assert_splits(tmp_path)


def test_voc_files_in_a_labels_folder(tmp_path):
    write_images(tmp_path, "{sensor}/{split}")
    write_labels(tmp_path, "labels/{split}", voc(("car", BOX)), "xml")
    assert_splits(tmp_path)


@pytest.mark.parametrize(
    ("images", "file"),
    [
        ("{sensor}/{split}", "annotations/{split}.json"),
        ("{sensor}/{split}", "annotations/instances_{split}2017.json"),
        ("{sensor}/{split}", "{split}.json"),
        ("{split}/{sensor}", "{split}/_annotations.coco.json"),
        ("{split}/{sensor}", "annotations/instances_{split}.json"),
        ("{sensor}", "annotations/{split}.json"),
        ("{sensor}", "{split}.json"),
    ],
)
def test_coco_arrangements(tmp_path, images, file):
    write_images(tmp_path, images)
    for split, stems in SPLITS.items():
        write(tmp_path / file.format(split=split), coco(stems))
    assert_splits(tmp_path)
    assert open_dataset(tmp_path, "val").classes == ["person", "car"]


def test_one_coco_file_for_all_splits(tmp_path):
    write_images(tmp_path, "{sensor}/{split}")
    write(tmp_path / "annotations.json", coco("abc"))
    assert_splits(tmp_path)


def test_coco_boxes_drawn_on_a_smaller_thermal_image(tmp_path):
    write(tmp_path / "rgb/a.png", rgb(0, (80, 96)))
    write(tmp_path / "thermal/a.png", thermal())
    content = coco("a")
    content["images"][0] |= {"width": 40, "height": 32}
    content["categories"][0]["name"] = " car "
    write(tmp_path / "annotations.json", content)
    assert_frame(open_dataset(tmp_path, "all"), 0, 0, "car", [20, 24, 60, 72])


def test_coco_size_that_is_neither_images(tmp_path):
    def declaring(width, height):
        content = coco("a")
        content["images"][0] |= {"width": width, "height": height}
        return write(pairs(tmp_path, "a", labels=None) / "train.json", content).parent

    assert_frame(open_dataset(declaring("80", 64), "train"), 0, 0, "car", [5, 4, 15, 12])
    assert_frame(open_dataset(declaring(0, None), "train"), 0, 0, "car")
    refused(declaring(32, 40), "gives a the size 32x40, but")  # turned
    refused(declaring(10, 8), "gives a the size 10x8, but")  # the box lies outside that


@pytest.mark.parametrize("flag", ["ignore", "iscrowd"])
def test_coco_regions_to_ignore_are_no_targets(tmp_path, flag):
    write(pairs(tmp_path, "a", labels=None) / "train.json", coco("a", **{flag: 1}))
    (frame,) = open_dataset(tmp_path, "train").frames
    assert (frame.objects.tolist(), frame.crowds.tolist()) == ([], [[*BOX, 1]])


def test_npy_caches_beside_images_are_not_frames(tmp_path):
    write_images(tmp_path, "{sensor}/{split}", ("images", "imagesIR"))
    write_labels(tmp_path, "labels/{split}")
    write(tmp_path / "images/train/a.npy", rgb())
    assert_splits(tmp_path, classes=["person", "car"])


def test_coco_image_that_is_missing_is_refused(tmp_path):
    write_images(tmp_path, "{sensor}/{split}")
    write(tmp_path / "annotations/train.json", coco(["a", "b", "gone"]))
    with pytest.raises(ValueError, match=r"train\.json: no image has the stem 'gone'"):
        open_dataset(tmp_path, "train")


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize("given", ["set.yaml", "."])
def test_cft_yaml(tmp_path, lists, given):
    write_images(tmp_path, "{sensor}/images/{split}", ("day camera", "heat"))
    write_labels(tmp_path, "day camera/labels/{split}")
    text = "nc: 2\nnames: ['person', 'car']\n"
    for split, stems in SPLITS.items():
        for key, folder, extension in (("rgb", "day camera", "JPG"), ("ir", "heat", "png")):
            place = f"{folder}/images/{split}"
            if lists:
                order = stems if key == "rgb" else stems[::-1]
                write(tmp_path / f"{split}_{key}.txt", "\r\n".join(f"./{place}/{stem}.{extension}" for stem in order))
            text += f"{split}_{key}: {f'{split}_{key}.txt' if lists else place}\n"
    write(tmp_path / "set.yaml", text)
    assert_splits(tmp_path / given)


def test_yaml_with_another_machines_paths(tmp_path):
    (yolo_set(tmp_path, SPLITS) / "classes.txt").unlink()
    file = write(tmp_path / "set.yaml", "train_rgb: /gone/rgb\ntrain_ir: /gone/ir\nnames: [person, car]")
    assert_splits(tmp_path)
    with pytest.raises(FileNotFoundError, match="`train_rgb` names /gone/rgb"):
        open_dataset(file, "train")


@pytest.mark.parametrize(
    ("file", "text", "classes"),
    [
        ("classes.txt", "\ufeff0 person\r\n\r\n1\ttraffic light \r\n", ["person", "traffic light"]),
        ("classes.txt", "1: car\n0: person\n", ["person", "car"]),
        ("classes.txt", "2 wheeler\n4 wheeler\n", ["2 wheeler", "4 wheeler"]),
        ("classes.txt", "# ids from 0\n\nperson  # on foot\n// vehicles\ncar\n\n", ["person", "car"]),
        ("classes.txt", "Classes:\n-----\nperson\ncar\n", ["person", "car"]),
        ("classes.txt", "LLVIP class names\n\nperson\ncar\n", ["person", "car"]),
        ("classes.txt", "id,name\n0,person\n\n1,car\n", ["person", "car"]),
        ("classes.txt", "Our drone flights\n0 person\n1 car\n", ["person", "car"]),
        ("classes.txt", "2\nperson\ncar\n", ["person", "car"]),
        ("classes.txt", "person\r\r\ncar\r\r\n", ["person", "car"]),
        ("labels/train/classes.txt", "person\ncar\n", ["person", "car"]),
        ("data.yaml", "names:\n  1: car\n  0: vélo\n", ["vélo", "car"]),
        ("data.YML", "names: [no, 007]", ["no", "007"]),
    ],
)
def test_class_names(tmp_path, file, text, classes):
    (yolo_set(tmp_path) / "classes.txt").unlink()
    write(tmp_path / file, text)
    dataset = open_dataset(tmp_path, "val")
    assert dataset.classes == classes
    assert_frame(dataset, 0, 0, classes[1])


def test_names_files_that_disagree_are_refused(tmp_path):
    file = write(yolo_set(tmp_path) / "data.yaml", "names: [car, person]")
    with pytest.raises(ValueError, match="name the classes differently"):
        open_dataset(tmp_path, "train")
    assert open_dataset(file, "train").classes == ["car", "person"]


def test_classes_option_selects_and_orders(tmp_path, caplog):
    write(yolo_set(tmp_path) / "labels/train/a.txt", f"0 {YOLO_BOX}\n1 {YOLO_BOX}")
    assert open_dataset(tmp_path, "train", classes=["car", "person"])[0][1]["labels"].tolist() == [1, 0]
    assert_frame(open_dataset(tmp_path, "train", classes=["car"]), 0, 0, "car")
    assert "'person', which is not in the class list" in caplog.text
    with pytest.raises(ValueError, match="no class 'cra'; choose from person, car"):
        open_dataset(tmp_path, "train", classes=["cra"])


def test_unnamed_ids_get_one_list_for_all_splits(tmp_path):
    (yolo_set(tmp_path) / "classes.txt").unlink()
    write(tmp_path / "labels/train/a.txt", f"2 {YOLO_BOX}")
    assert open_dataset(tmp_path, "val").classes == ["0", "1", "2"]
    assert_frame(open_dataset(tmp_path, "val", classes=["x", "y", "z"]), 0, 0, "y")


def test_labels_option_picks_the_sensor(tmp_path):
    write_images(tmp_path, "images/{sensor}/{split}")
    write_labels(tmp_path, "labels/infrared/{split}")
    write_labels(tmp_path, "labels/visible/{split}", f"0 {YOLO_BOX}")
    write(tmp_path / "classes.txt", "person\ncar")
    assert_splits(tmp_path)
    assert_frame(open_dataset(tmp_path, "val", labels="rgb"), 0, 0, "person")


def test_archive_folder_with_odd_names_and_litter(tmp_path, caplog):
    root = yolo_set(tmp_path / "données [v2] (copy)" / "set", {"train": ["x.1", "caf\u00e9 [1]"]})
    (root / "infrared/train/caf\u00e9 [1].png").rename(root / "infrared/train/cafe\u0301 [1].PNG")
    for litter in (
        "visible/train/._x.1.png",
        "labels/train/._x.1.txt",
        "visible/.DS_Store",
        "infrared/train/Thumbs.db",
    ):
        write(root / litter, b"\x00\x05\x16\x07")
    yolo_set(tmp_path / "__MACOSX")
    dataset = open_dataset(tmp_path, "train")
    assert dataset.stems == ["caf\u00e9 [1]", "x.1"]
    assert_frame(dataset, 0, 1, "car")
    assert not caplog.text


def test_label_text_as_people_save_it(tmp_path):
    write(yolo_set(tmp_path) / "labels/train/a.txt", "\ufeff\r\n 1.0\t0.5  5e-1 .5 0.50  \r\n\r\n")
    assert_frame(open_dataset(tmp_path, "train"), 0, 0, "car")


def test_frames_without_objects_stay_in(tmp_path):
    write(yolo_set(tmp_path) / "labels/train/a.txt", "")
    (tmp_path / "labels/train/b.txt").unlink()
    dataset = open_dataset(tmp_path, "train")
    assert [tuple(target["boxes"].shape) for _, target in dataset] == [(0, 4), (0, 4), (1, 4)]
    assert_frame(dataset, 2, 2, "car")
