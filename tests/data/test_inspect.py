import re

from PIL import Image
from typer.testing import CliRunner

from fusedet.commands import app
from tests.data.builders import pairs, write, yolo_set


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_counts_and_sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(yolo_set(tmp_path / "set") / "classes.txt", "person\n[/bold] $car\n")
    write(tmp_path / "set/labels/train/a.txt", "")
    result = inspect("set")
    assert result.exit_code == 0
    assert "layout: yolo" in result.output
    for row in (r"pairs\W+3\W+2", r"no object\W+1\W+0", r"0 person\W+0\W+0", r"1 \[/bold\] \$car\W+2\W+2"):
        assert re.search(row, result.output)
    assert Image.open("inspect.jpg").size == (2 * 644 + 4, 2 * 256 + 4)
    assert inspect("set").exit_code == 0
    assert (tmp_path / "inspect-2.jpg").exists()


def test_every_fault_is_listed_and_the_exit_status_says_so(tmp_path):
    write(yolo_set(tmp_path) / "labels/train/a.txt", "1 20 16 20 16")
    (tmp_path / "infrared/val/d.png").unlink()
    result = inspect(tmp_path, "--out", tmp_path / "sheet.png")
    assert result.exit_code == 1
    assert "a.txt, line 1" in result.output
    assert "d.png: no thermal image" in result.output
    assert (tmp_path / "sheet.png").exists()
    assert inspect(tmp_path, "--pairs", 0, "--skip-bad").exit_code == 0


def test_overlapping_lists_are_shown(tmp_path):
    write(pairs(tmp_path, "abc") / "train.txt", "a\nb")
    write(tmp_path / "val.txt", "b\nc")
    shown = f"frames in both train and val, which inflates scores (1):\n  {tmp_path}/visible/b.png\n"
    assert shown in inspect(tmp_path, "--pairs", 0).output


def test_one_sensors_sheet(tmp_path):
    result = inspect(pairs(tmp_path, "a", visible=None), "--out", tmp_path / "sheet.png")
    assert "modalities: thermal\n" in result.output
    assert Image.open(tmp_path / "sheet.png").getpixel((310, 250)) == (200, 200, 200)


def test_oriented_boxes_are_announced_and_drawn(tmp_path):
    pairs(tmp_path, "a", visible=None, content="0 0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5")
    assert "boxes: oriented (1 of 1 are turned)" in inspect(tmp_path, "--out", tmp_path / "sheet.png").output
    sheet = Image.open(tmp_path / "sheet.png")
    assert sheet.getpixel((120, 160)) != sheet.getpixel((80, 180)) == (200, 200, 200)  # turned, not enclosing
