import json

import pytest
import torch

from fusedet import create_model
from fusedet.evaluation.cost import count_flops, measure
from fusedops import use_backend

TINY = {"width": 1 / 16, "size": 64}


def test_convolutions_are_counted_as_by_hand():
    model, counts = create_model("cmee-n", 2, fusion="add", **TINY).eval(), []
    counted = count_flops(model, (48, 64))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda own, _, out: counts.append(2 * out.numel() * own.weight[0].numel()))
    model(torch.rand(1, 4, 48, 64))
    assert counted == {"all": sum(counts), "fusion": 0, "attention": 0}


def test_attention_and_the_ops_are_counted_on_any_backend():
    model = create_model("cmee-paper", 2, stages=(2,), heads=1, **TINY)
    with use_backend("triton"):
        counted = count_flops(model, (64, 64))
    assert counted == count_flops(model, (64, 64))
    tokens, channels = 8 * 8, model.fusions[2].msffm[0].channels
    assert counted["attention"] == 2 * 2 * 2 * tokens**2 * channels / 4  # two directions of two products
    plain = count_flops(create_model("cmee-paper", 2, stages=(2,), heads=1, msffm=False, **TINY), (64, 64))
    convolutions, taps, pooling = 2 * channels + 9, 3 * 25, 5 + 5 * 5 / 8
    assert counted["fusion"] - plain["fusion"] == 2 * 2 * tokens * channels * (convolutions + taps + pooling)


def test_the_two_stage_detector_is_measured_in_16_bits():
    model = create_model("trimodal-b0", 1, modalities="thermal")
    model.rpn._post_nms_top_n["testing"] = 2
    memory = measure(model, (32, 32), 1, torch.bfloat16, 0)["memory_bytes"]
    assert memory["weights"] >= 4 * sum(p.numel() for p in model.parameters()) and memory["peak_of_a_call"] > 0


def test_the_command_reports_a_run(fusedet, make_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fusedet.commands.profile.is_interpreting", lambda: False)
    run = make_run("cmee-n", **TINY)
    output = fusedet(
        "profile", run, "--frame", 80, 40, "--seconds", 0.01, "--device", "cpu", "--dtype", "bf16", "--out", tmp_path
    )
    saved = json.loads((tmp_path / "profile.json").read_text())
    parameters = sum(p.numel() for p in create_model("cmee-n", 2, **TINY).parameters())
    assert (saved["input"], saved["parameters"]["all"]) == ([64, 32], parameters)
    assert saved["memory_bytes"]["peak_of_a_call"] > 4 * 64 * 32 * 4
    assert saved["latency_ms"].keys() == {"network", "whole_call"} and "frames/s" in output
    with pytest.raises(ValueError, match="--fusion is for a named model"):
        fusedet("profile", run, "--fusion", "add")


def test_the_command_takes_a_name_and_never_times_the_interpreter(fusedet, monkeypatch):
    monkeypatch.setattr("fusedet.commands.profile.is_interpreting", lambda: True)
    arguments = ("profile", "cmee-n", "--width", 1 / 16, "--size", 32, "--fusion", "add")
    with use_backend("triton"):
        assert "attention 0.00" in fusedet(*arguments, "--seconds", 0)
        with pytest.raises(ValueError, match="no latency"):
            fusedet(*arguments)
    with pytest.raises(FileNotFoundError, match="nor one of cmee-n"):
        fusedet("profile", "cmee-x")
