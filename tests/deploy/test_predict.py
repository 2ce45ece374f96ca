import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

from fusedet import load_model, open_dataset
from fusedet.boxes import cropped, from_rows, rows_of
from fusedet.data import open_splits, save_data_record
from fusedet.nets.folding import folded
from fusedet.prediction import sources
from fusedet.prediction.drawing import side_by_side
from fusedet.prediction.heat_maps import fusion_heat_maps
from fusedet.prediction.video import read_videos
from tests.data.builders import noise, write

FEW = ("--max-detections", 5)


def expected(run, image):
    model = folded(load_model(run))
    model.score_threshold, model.max_detections = 0.25, 5
    with torch.no_grad():
        return model([image])[0]


def assert_coco_matches(out, image_id, found):
    rows = [a for a in json.loads((out / "predictions.json").read_text())["annotations"] if a["image_id"] == image_id]
    assert [row["category_id"] - 1 for row in rows] == found["labels"].tolist() != []
    boxes = box_convert(torch.tensor([row["bbox"] for row in rows]), "xywh", "xyxy")
    torch.testing.assert_close(boxes, found["boxes"], atol=0.006, rtol=0)


def write_video(path, frames, rate, pixel_format="bgr0"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", rate)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = frames[0].shape[:2], pixel_format
        for pixels in frames:
            source = "rgb24" if pixels.ndim == 3 else "gray16le" if pixels.dtype == np.uint16 else "gray"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format=source)))
        container.mux(stream.encode())
    return path


def test_two_folders_give_coco_in_the_original_pixels(fusedet, run, pairs, tmp_path):
    arguments = ("predict", run, pairs / "visible/val", pairs / "infrared/val", "--out", tmp_path, *FEW)
    fusedet(*arguments)
    dataset, saved = open_dataset(pairs, "val"), json.loads((tmp_path / "predictions.json").read_text())
    assert saved["images"][3] == {"id": 4, "file_name": f"{dataset.stems[3]}.png", "width": 90, "height": 60}
    assert_coco_matches(tmp_path, 4, expected(run, dataset[3][0]))
    assert sorted(file.stem for file in (tmp_path / "pictures").iterdir()) == dataset.stems
    with pytest.raises(FileExistsError):
        fusedet(*arguments)


def test_a_data_set_gives_yolo_text_that_reads_back(fusedet, run, pairs, tmp_path):
    fusedet("predict", run, pairs, "--out", tmp_path, "--format", "yolo", "--no-pictures", "--batch", 1, *FEW)
    for sensor in ("visible", "infrared"):
        shutil.copytree(pairs / sensor / "val", tmp_path / sensor)
    image, target = open_dataset(tmp_path, "all")[1]
    found = expected(run, image)
    assert target["labels"].tolist() == found["labels"].tolist() != []
    torch.testing.assert_close(target["boxes"], found["boxes"], atol=1e-3, rtol=0)


def test_a_bordered_pair_is_cropped_and_its_boxes_put_back(fusedet, run, tmp_path):
    pixels = noise(512, 640, 4)
    padded = np.pad(pixels, [(100, 100), (100, 100), (0, 0)], constant_values=255)
    files = write(tmp_path / "a.bmp", padded[..., :3]), write(tmp_path / "b.bmp", padded[..., 3])
    fusedet("predict", run, *files, "--out", tmp_path, "--heat-maps", *FEW)
    found = expected(run, torch.from_numpy(pixels).permute(2, 0, 1) / 255)
    assert_coco_matches(tmp_path, 1, found | {"boxes": found["boxes"] + 100})
    assert Image.open(tmp_path / "pictures/a.jpg").size == (2 * 840 + 4, 712)
    assert Image.open(tmp_path / "heat_maps/a.jpg").size == (4 * 644 - 4, 2 * 516 - 4)


def test_npy_frames_are_read_as_in_training(fusedet, make_run, stacks, pairs, tmp_path):
    run = make_run("trimodal-b0", modalities=("rgb", "thermal", "event"), bgr=True)
    save_data_record(run, *open_splits(stacks, thermal_range=(0, 255)))  # another run's: the weights decide
    val = open_dataset(stacks, "val", bgr=True)
    fusedet("predict", run, val.frames[0].rgb, "--out", tmp_path, "--heat-maps", *FEW)
    assert_coco_matches(tmp_path, 1, expected(run, val[0][0]))
    with pytest.raises(ValueError, match="needs five-channel .npy frames"):
        fusedet("predict", run, pairs / "visible/val", pairs / "infrared/val")


def test_a_thermal_model_needs_only_thermal_files(fusedet, make_run, run, pairs, tmp_path):
    thermal_run = make_run("cmee-n", modalities=("thermal",), size=64)
    fusedet("predict", thermal_run, pairs / "infrared/val", "--out", tmp_path, *FEW)
    assert_coco_matches(tmp_path, 1, expected(thermal_run, open_dataset(pairs, "val")[0][0]))
    with pytest.raises(ValueError, match="give the thermal folder"):
        fusedet("predict", run, pairs / "visible/val")


def test_a_missing_partner_is_refused_before_anything_is_written(fusedet, run, pairs, tmp_path):
    (shutil.copytree(pairs / "infrared/val", tmp_path / "ir") / "frame_00004.png").unlink()
    with pytest.raises(ValueError, match="frame_00004.png: no thermal image"):
        fusedet("predict", run, pairs / "visible/val", tmp_path / "ir", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_swapped_sensors_are_pointed_out(fusedet, run, pairs, tmp_path, caplog):
    files = [pairs / sensor / "val/frame_00004.png" for sensor in ("visible", "infrared")]
    fusedet("predict", run, *files, "--out", tmp_path / "right", *FEW)
    assert not caplog.text
    with pytest.raises(ValueError, match="RGB and thermal are swapped"):
        fusedet("predict", run, *files[::-1], "--out", tmp_path / "swapped", *FEW)
    fusedet("predict", run, *files[::-1], "--out", tmp_path / "swapped", "--palette", "none", *FEW)
    assert "is RGB given first" in caplog.text


def test_two_videos(fusedet, run, tmp_path):
    frames = [noise(45, 61, 4, seed=seed) for seed in range(3)]
    colour = write_video(tmp_path / "a.mkv", [frame[..., :3].copy() for frame in frames], 25)
    heat = write_video(
        tmp_path / "b.mkv", [frame[..., 3].astype(np.uint16) * 2 + 7000 for frame in frames], 25, "gray16le"
    )
    fusedet("predict", run, colour, heat, "--out", tmp_path, *FEW)
    assert_coco_matches(tmp_path, 3, expected(run, torch.from_numpy(frames[2]).permute(2, 0, 1) / 255))
    with av.open(str(tmp_path / "side_by_side.mp4")) as written:
        assert (written.streams.video[0].guessed_rate, len(list(written.decode(video=0)))) == (25, 3)
    with pytest.raises(ValueError, match="c.mp4: corrupt video"):
        fusedet("predict", run, colour, write(tmp_path / "c.mp4", b"not a video"), "--out", tmp_path / "other")


@pytest.mark.parametrize(
    ("rate", "count", "partners", "told"),
    [
        (30, 6, [0, 1, 2, 3, 4, 5], ""),
        (10, 2, [0, 0, 1, 1, 1, 1], "paired by time"),
        (60, 12, [0, 2, 4, 6, 8, 10], "paired by time"),
        (30, 5, [0, 1, 2, 3, 4], "b.mkv ends first"),
        (30, 7, [0, 1, 2, 3, 4, 5], "a.mkv ends first"),
    ],
)
def test_video_frames_are_paired_by_time(tmp_path, caplog, rate, count, partners, told):
    colour = write_video(tmp_path / "a.mkv", [noise(8, 8, 3)] * 6, 30)
    heat = write_video(tmp_path / "b.mkv", [np.full((4, 4), 20 * n, np.uint8) for n in range(count)], rate, "gray")
    assert [planes["thermal"].mean() for planes in read_videos(colour, heat)] == [20 * n for n in partners]
    assert len(caplog.records) == bool(told)
    assert told in caplog.text


def test_heat_maps_lie_over_the_unpadded_image(run):
    def light_one_cell(_module, _inputs, fused):
        lit = torch.zeros_like(fused)
        lit[..., 8, 3] = 1
        return lit

    model = load_model(run)
    model.fusions[2].register_forward_hook(light_one_cell)
    heat = fusion_heat_maps(model, torch.rand(4, 80, 120))["stride 8, fused"]
    assert heat.shape == (80, 120)
    assert (heat == 1).nonzero().float().mean(dim=0).tolist() == [8 * 8 + 3.5, 3 * 8 + 3.5]


@pytest.mark.parametrize(("name", "workers"), [("SIGTERM", 1), ("SIGHUP", 0)])
def test_a_stopped_prediction_keeps_its_results(name, workers, make_run, tmp_path):
    if workers:
        inputs = [tmp_path / "rgb", tmp_path / "ir"]
        for folder, index in itertools.product(inputs, range(400)):
            write(folder / f"{index}.png", noise(32, 32))
    else:
        inputs = [write_video(tmp_path / name, [noise(32, 32)] * 400, 25, "gray") for name in ("a.mkv", "b.mkv")]
    out, run = tmp_path / "out", make_run("cmee-n", size=32, width=1 / 16)
    command = [sys.executable, "-m", "fusedet", "predict", run, *inputs, "--out", out, "--workers", workers, *FEW]
    process = subprocess.Popen(list(map(str, command)), start_new_session=True)
    while process.poll() is None and len(list(out.glob("pictures/*.jpg"))) < 10:
        time.sleep(0.01)
    os.killpg(process.pid, getattr(signal, name))
    assert process.wait() == 128 + getattr(signal, name)
    assert 10 <= len(json.loads((out / "predictions.json").read_text())["images"]) < 400
    if not workers:
        with av.open(str(out / "side_by_side.mp4")) as written:
            assert len(list(written.decode(video=0))) >= 8


def test_frames_before_a_break_in_a_video_are_kept(fusedet, run, tmp_path, monkeypatch):
    def broken(*_, **__):
        yield from [{"rgb": noise(32, 32, 3), "thermal": noise(32, 32, 1)}] * 3
        raise ValueError("corrupt video")

    monkeypatch.setattr(sources, "read_videos", broken)
    videos = [write_video(tmp_path / name, [noise(32, 32, 3)], 25) for name in ("a.mkv", "b.mkv")]
    with pytest.raises(ValueError, match="corrupt video"):
        fusedet("predict", run, *videos, "--out", tmp_path, *FEW)
    assert len(json.loads((tmp_path / "predictions.json").read_text())["images"]) == 3


def test_a_full_disk_leaves_no_half_label_file(make_run, pairs, tmp_path):
    limited = "import resource; from fusedet.commands import main; resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    arguments = ["predict", make_run("cmee-n", size=32, width=1 / 16), pairs, "--out", tmp_path, "--format=yolo"]
    done = subprocess.run([sys.executable, "-c", f"{limited}; main()", *map(str, arguments)], capture_output=True)
    assert done.returncode == 1 and b"frame_00004.txt" in done.stderr
    assert not list((tmp_path / "labels").iterdir())


HOLD = """
import sys
from pathlib import Path
from fusedet.files import chosen_or_unused, claim
with chosen_or_unused(None, Path("predictions")), claim([Path("mine/predictions.json"), Path("a.onnx")], False):
    print(flush=True)
    sys.stdin.read()
"""


def test_two_commands_at_once_never_write_the_same_file(fusedet, run, pairs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "saved in predictions-2" in fusedet("predict", run, pairs, "--no-pictures")
        for arguments in (("predict", run, pairs, "--out", "mine"), ("export", run, "--out", "a.onnx")):
            with pytest.raises(FileExistsError, match="another command is writing"):
                fusedet(*arguments, "--overwrite")
    assert not list(tmp_path.rglob("*.lock"))


@pytest.mark.parametrize("label_format", ["yolo", "dota"])
def test_oriented_text_reads_back(fusedet, make_run, pairs, tmp_path, label_format):
    run = make_run("cmee-n", size=64, width=1 / 16, boxes="oriented")
    fusedet("predict", run, pairs, "--out", tmp_path, "--format", label_format, "--no-pictures", "--batch", 1, *FEW)
    for sensor in ("visible", "infrared"):
        shutil.copytree(pairs / sensor / "val", tmp_path / sensor)
    image, target = open_dataset(tmp_path, "all", boxes="oriented")[1]
    found = expected(run, image)
    assert target["labels"].tolist() == found["labels"].tolist() != []
    rows = rows_of(found).numpy()
    rows = cropped(rows, np.tile((0, 0, 90, 60), (5, 1)))[0] if label_format == "yolo" else rows
    np.testing.assert_allclose(rows_of(target), rows, atol=0.006)


def test_an_oriented_box_is_drawn_along_its_sides():
    diamond = from_rows(torch.tensor([[160.0, 60, 260, 160, 160, 260, 60, 160]])) | {"labels": torch.tensor([0])}
    lit = np.asarray(side_by_side(torch.zeros(1, 320, 320), diamond, ["car"])).any(axis=2)
    assert lit[210, 110] and lit[210, 210] and not lit[260, 60] and not lit[210, 260]
