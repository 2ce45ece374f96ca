import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

import fusedet
from fusedet.commands import app
from fusedet.data import synthetic
from fusedet.nets import fusions
from fusedet.training import parity

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_custom_fusion(data, flags, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fusions, "_FUSIONS", dict(fusions._FUSIONS))
        with pytest.raises(SystemExit, match="0"):
            arguments = ["train", data, "--out", tmp_path, *flags, "--fusion=weighted-sum", "--max-steps=1"]
            run_example("custom_fusion.py", patch, *arguments)
        assert type(fusedet.load_model(tmp_path).fusions[3]).__name__ == "WeightedSum"
    with pytest.raises(ValueError, match="unknown fusion 'weighted-sum'.*register"):
        fusedet.load_model(tmp_path)


def test_ablation(data, tmp_path, monkeypatch, capsys):
    sweep = ["modalities", "thermal", "rgb,thermal", "--size=64", "--max-steps=1", "--out", tmp_path]
    run_example("ablation.py", monkeypatch, data, *sweep)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["thermal", "rgb,thermal"]
    assert float(rows[0][1]) < float(rows[1][1]) and all(0 <= float(row[3]) <= 100 for row in rows)


def test_ablation_over_seeds(finished, data, monkeypatch, capsys):
    monkeypatch.setattr(fusedet, "train", lambda *_, seed, **__: {"mAP": seed / 10, "mAP50": 0.5})
    monkeypatch.setattr(fusedet, "load_model", lambda run, model=fusedet.load_model(finished): model)
    run_example("ablation.py", monkeypatch, data, "fusion", "add", "--seeds", 1, 2, 3)
    assert capsys.readouterr().out.endswith("| 20.00 ± 10.00 | 50.00 ± 0.00 |\n")


def test_demo(tmp_path, monkeypatch):
    """One epoch of it. The kernels' own step is the costly part, and test_backends.py covers the kernels."""
    pytest.importorskip("triton")
    monkeypatch.setattr(synthetic, "generate", partial(synthetic.generate, train=16, val=8))
    monkeypatch.setattr(parity, "step_differences", lambda *_: (0.0, 0.5))
    monkeypatch.setattr(parity, "differences_in_interpreter", lambda *_: (0.0, 0.5))
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path), "--epochs=1"])
    assert "held-out mAP50" in result.output and "with thermal blanked" in result.output
    assert Image.open(tmp_path / "detections.png").width > 640
    assert "kernels disagree" in str(result.exception)
    assert isinstance(CliRunner().invoke(app, ["demo", "--out", str(tmp_path)]).exception, FileExistsError)
