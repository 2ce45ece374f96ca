import copy
import runpy
from pathlib import Path

import pytest
import torch

import fusedops

EXAMPLES = Path(__file__).parents[1] / "examples"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_example(name):
    torch.manual_seed(0)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def untrained(model):
    return [
        name for name, weight in model.named_parameters() if weight.grad is None or not weight.grad.isfinite().all()
    ]


def test_the_bare_op_trains_its_module_alike_on_both_backends(capsys):
    module = run_example("bare_op")["exchange"].double()
    assert "two maps of (4, 32, 20, 20)" in capsys.readouterr().out
    assert untrained(module) == []

    maps = torch.randn(2, 1, 32, 6, 7, device=DEVICE, dtype=torch.float64)
    expected = module(*maps)
    with fusedops.use_backend("triton"), torch.backends.cudnn.flags(enabled=False):
        found = copy.deepcopy(module).float()(*maps.float())
    torch.testing.assert_close(found, tuple(x.float() for x in expected))


def test_retinanet_learns_from_both_streams_and_predicts(capsys):
    example = run_example("retinanet_two_stream")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0]

    model = example["model"]
    assert untrained(model) == []
    model.score_thresh = 0.0
    found = model.eval()(example["images"])
    assert [len(image["boxes"]) > 0 for image in found] == [True, True]


def test_the_yolo_config_builds_and_trains_every_block(capsys):
    model = run_example("yolo_config")["model"]
    assert capsys.readouterr().out.splitlines() == [f"stride {s}: (2, 8, {96 // s}, {128 // s})" for s in (8, 16, 32)]
    assert untrained(model) == []
    assert (model.layers[10].channels, model.layers[10].attention.heads) == (32, 2) and model.layers[4].shortcut


@pytest.mark.parametrize("fusion", ["CMFFM", "BiTE", "CSSA", "GAFF"])
def test_the_parser_branch_takes_every_fusion_at_another_width(fusion):
    example = runpy.run_path(str(EXAMPLES / "yolo_config.py"))
    config = copy.deepcopy(example["CONFIG"])
    config[10] = [[4, 9], fusion, []]
    model = example["Model"](config, width_multiple=0.375)
    assert (type(model.layers[10]).__name__, model.layers[10].channels, model.strides) == (fusion, 48, [8, 16, 32])
