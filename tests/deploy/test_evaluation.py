import json
import math
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

from fusedet import load_model, open_dataset
from fusedet.data import open_splits, save_data_record
from fusedet.evaluation import evaluate
from tests.data.builders import coco, write, yolo_set

BOX, FAR = [0, 0, 10, 10], [50, 50, 60, 60]


class Frames(list):
    """Each frame is a list of (label, box), and its image is filled with its index."""

    classes, modalities = ["person", "car", "bus"], ("rgb", "thermal")

    def __init__(self, *frames):
        for index, objects in enumerate(frames):
            labels, boxes = torch.tensor([o[0] for o in objects]), torch.tensor([o[1] for o in objects]).float()
            self.append((torch.full((4, 2, 2), float(index)), {"labels": labels.long(), "boxes": boxes.view(-1, 4)}))


class Scripted(torch.nn.Module):
    """Answers each frame with its list of (label, box, score)."""

    def __init__(self, *answers, classes=Frames.classes):
        super().__init__()
        self.answers, self.classes, self.seen, self.score_threshold = answers, classes, [], 0.5

    def forward(self, images):
        self.seen += images
        results = []
        for image in images:
            labels, boxes, scores = ([row[n] for row in self.answers[int(image[3, 0, 0])]] for n in range(3))
            boxes = torch.tensor(boxes).float().view(-1, 4)
            results.append({"labels": torch.tensor(labels).long(), "boxes": boxes, "scores": torch.tensor(scores)})
        return results


def test_scores_worked_out_by_hand():
    # Persons rank hit, miss, hit: precision is 1 at 51 of the 101 recalls and 2/3 at the rest.
    # The car's IoU of 0.72 passes five of the ten thresholds.
    frames = Frames([(0, BOX), (1, BOX)], [], [(0, BOX)])
    model = Scripted([(0, BOX, 0.9), (1, [0, 0, 10, 7.2], 0.5)], [(0, BOX, 0.8), (2, BOX, 0.9)], [(0, BOX, 0.7)])
    scores, person = evaluate(model, frames), (51 + 50 * 2 / 3) / 101
    assert (scores.map50, scores.map75, scores.map) == pytest.approx(((person + 1) / 2, person / 2, (person + 0.5) / 2))
    assert [row.boxes for row in scores.per_class.values()] == [2, 1, 0]
    assert math.isnan(scores.per_class["bus"].map)


def test_more_than_a_hundred_objects_in_an_image():
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(206)]
    assert evaluate(Scripted([(0, b, 0.9) for b in boxes]), Frames([(0, b) for b in boxes])).map == 1


def test_no_detections_score_zero():
    assert evaluate(Scripted([]), Frames([(0, BOX)])).map == 0


def test_classes_are_matched_by_name():
    model = Scripted([(0, FAR, 0.9), (1, BOX, 0.9), (2, BOX, 0.8)], classes=["Car", "dog", "person"])
    assert evaluate(model, Frames([(0, BOX), (1, FAR)])).map == 1
    with pytest.raises(ValueError, match="no name in common"):
        evaluate(Scripted(classes=["0", "1"]), Frames([]))


def test_crowd_regions_are_neither_objects_nor_false_alarms(tmp_path):
    shutil.rmtree(yolo_set(tmp_path, {"val": "a"}) / "labels")
    content = coco("a")
    content["annotations"].append({"id": 5, "image_id": 10, "category_id": 7, "bbox": [0, 0, 9, 32], "iscrowd": 1})
    dataset = open_dataset(write(tmp_path / "val.json", content).parent, "val")
    assert len(dataset[0][1]["boxes"]) == 1
    assert evaluate(Scripted([(1, [1, 1, 5, 5], 0.9), (1, [10, 8, 30, 24], 0.5)]), dataset).map == 1


def test_blanking_and_what_is_left_untouched():
    model, frames, state = Scripted([], []), Frames([(0, BOX)], []), torch.get_rng_state()
    evaluate(model, frames, blank="rgb")
    assert model.seen[1][:, 0, 0].tolist() == [0, 0, 0, 1]
    assert (model.training, model.score_threshold, frames[1][0].min()) == (True, 0.5, 1)
    assert torch.get_rng_state().equal(state)
    with pytest.raises(ValueError, match="the data has rgb, thermal"):
        evaluate(model, frames, blank="event")


def three_frames():
    return Scripted([(0, BOX, 0.9)], [(0, FAR, 0.8)], [(0, BOX, 0.7)]), Frames(*[[(0, BOX)]] * 3)


def evaluate_a_share(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    model, frames = three_frames()
    scores = evaluate(model, frames)
    write(folder / f"{rank}.json", [len(model.seen), scores.images, scores.map])
    dist.destroy_process_group()


def test_two_processes_count_each_image_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.start_processes(evaluate_a_share, (tmp_path,), nprocs=2, start_method="spawn")
    alone = evaluate(*three_frames()).map
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[2, 3, alone], [1, 3, alone]]


def test_eval_command_records_its_settings(fusedet, run, pairs, tmp_path):
    flags = ["--split", "train", "--conf", 0.01, "--nms-iou", 0.7, "--blank", "thermal", "--stems", "n*"]
    output = fusedet("eval", run, pairs, "--out", tmp_path, *flags)
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert [saved[k] for k in ("split", "conf", "nms_iou", "blank", "images")] == ["train", 0.01, 0.7, "thermal", 2]
    night = open_dataset(pairs, "train").subset(["nframe_00001", "nframe_00003"])
    scores = evaluate(load_model(run), night, score_threshold=0.01, nms_iou=0.7, blank="thermal")
    assert (saved["mAP"], saved["mAP50"], saved["mAP75"]) == (scores.map, scores.map50, scores.map75)
    assert f"{scores.map50:.3f}" in output
    assert (tmp_path / "pr_curves.png").exists()
    with pytest.raises(FileExistsError, match="--overwrite"):
        fusedet("eval", run, pairs, "--out", tmp_path)


def test_eval_command_scores_the_held_out_frames_and_keeps_names_as_text(fusedet, run, tmp_path):
    data, own_run = yolo_set(tmp_path / "data", {"train": "abcde"}), shutil.copytree(run, tmp_path / "run")
    write(data / "classes.txt", "person\n_$\\bad{$ [/x]\n")
    save_data_record(own_run, *open_splits(data, holdout=0.4))
    assert "_$\\bad{$ [/x]" in fusedet("eval", own_run, data)
    saved = json.loads((own_run / "eval-val/scores.json").read_text())
    assert (saved["images"], saved["held_out"], saved["per_class"]["person"]["mAP"]) == (2, True, None)


def test_files_are_read_as_the_model_expects(make_run, stacks):
    model, seen = load_model(make_run("cmee-n", size=64, width=1 / 16, bgr=True)), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0][0]))
    evaluate(model, open_dataset(stacks, "val"))
    assert torch.equal(seen[0], open_dataset(stacks, "val", bgr=True)[0][0])
    assert not torch.equal(seen[0], open_dataset(stacks, "val")[0][0])
    with pytest.raises(ValueError, match="can't apply to 8-bit"):
        evaluate(load_model(make_run("cmee-n", width=1 / 16, thermal_range=(7000, 9000))), open_dataset(stacks, "val"))


def test_a_shift_moves_rgb_alone():
    frames, model = Frames([(0, BOX)]), Scripted([(0, BOX, 0.9)])
    image = torch.cat([torch.rand(3, 8, 9), torch.rand(1, 8, 9) / 2])
    frames[0] = image, frames[0][1]
    assert evaluate(model, frames, shift=3).map == evaluate(model, frames, shift=-2).map == 1
    down, up = model.seen
    assert down[:3, 3:, 3:].equal(image[:3, :-3, :-3]) and up[:3, :-2, :-2].equal(image[:3, 2:, 2:])
    assert down[:3, 0, 3:].equal(image[:3, 0, :-3])
    assert down[3].equal(image[3]) and up[3].equal(image[3])
    frames.modalities = ("thermal",)
    with pytest.raises(ValueError, match="can't shift 'rgb'; the data has thermal"):
        evaluate(model, frames, shift=3)


def test_an_oriented_model_is_scored_on_corners_and_knows_what_is_difficult(make_run, tmp_path):
    lines = "10 4 30 14 26 22 6 12 car 0\n30 4 40 9 38 13 28 8 car 1\n"
    dataset = open_dataset(write(yolo_set(tmp_path, {"val": "a"}) / "labels/val/a.txt", lines).parents[2], "val")
    model = load_model(make_run("cmee-n", size=32, width=1 / 16, boxes="oriented"))
    coco_scores, dota_scores = (evaluate(model, dataset, rules=rules) for rules in ("coco", "dota"))
    assert (coco_scores.oriented, coco_scores.per_class["car"].boxes, dota_scores.per_class["car"].boxes) == (
        True,
        2,
        1,
    )


def test_an_oriented_model_is_scored_on_the_kind_that_was_asked_for_or_labelled(make_run, tmp_path):
    model = load_model(make_run("cmee-n", size=32, width=1 / 16, boxes="oriented"))
    root = yolo_set(tmp_path, {"val": "a"})
    assert not evaluate(model, open_dataset(root, "val")).oriented
    assert evaluate(model, open_dataset(root, "val", boxes="oriented")).oriented
    write(root / "labels/val/a.txt", "10 4 30 14 26 22 6 12 car 0")
    assert not evaluate(model, open_dataset(root, "val", boxes="horizontal")).oriented
