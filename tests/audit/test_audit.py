"""That the audit counts rightly and can fail. `make audit` runs it whole."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fusedops
from fusedops import selfcheck
from fusedops.cases import ATTENTION, OPS, Setting, as_tuple
from fusedops.runtime import configs
from kernels_bench.__main__ import main
from tests.harness import needs_kernels

pytestmark = needs_kernels
pytest.importorskip("triton")
pytest.importorskip("torchvision")

from kernels_bench.audit import builds, counts, offline, sass, sections, workloads  # noqa: E402
from kernels_bench.audit.autocast import autocast  # noqa: E402
from kernels_bench.audit.table import Table  # noqa: E402
from kernels_bench.audit.traffic import count  # noqa: E402


def test_a_count_that_can_be_done_by_hand():
    x = torch.empty(1000, device="meta", requires_grad=True)
    traffic = count(torch.exp, [x])
    # Forward reads x and writes the result, which it keeps; backward reads two and writes one.
    assert (traffic.launches, traffic.moved, traffic.kept) == (2, 5 * 4000, 4000)


@pytest.mark.parametrize(("training", "passes"), [(True, 8), (False, 5)])
def test_batch_norm_reads_its_maps_twice_in_training(training, passes):
    setting, norm = Setting(counts.HEADLINE_MAP), torch.nn.BatchNorm2d(256, device="meta").train(training)
    assert count(norm, [setting.map()], norm.parameters()).moved / setting.map_bytes == pytest.approx(passes, abs=0.01)


def test_our_kernels_are_counted_with_their_scratch():
    setting, op = Setting(counts.HEADLINE_MAP), OPS["gated_exchange"]
    traffic = count(op.call, op.inputs(setting))
    assert [call.name for call in traffic.kernels] == ["exchange_forward", "exchange_backward", "sum_partials"]
    assert op.floor * setting.map_bytes < traffic.moved < 11 * setting.map_bytes


def test_a_convolution_of_one_channel_answers_in_its_weights_layout():
    conv = torch.nn.Conv2d(1, 8, 3, device="meta").to(memory_format=torch.channels_last)
    with offline.recording("sm_90"):
        assert conv(torch.empty(2, 1, 8, 8, device="meta")).stride(1) == 1


def test_the_counted_targets_hold_and_the_page_shows_todays_counts():
    tables, page = sections.counted(), sections.PAGE.read_text(encoding="utf-8")
    assert [failure for table in tables.values() for failure in table.failures] == []
    if f"under {sections.versions()}." in page:  # Another PyTorch makes other calls.
        assert sections.with_tables(page, tables) == page, "run `make docs`"


def test_a_missed_target_fails(monkeypatch):
    monkeypatch.setattr(counts.cases, "PLAIN", {"gated_exchange": counts.cases.PLAIN["gated_exchange"]})
    monkeypatch.setattr(counts, "_add_op", lambda table, name, label, s: count(OPS[name].call, OPS[name].inputs(s)))
    monkeypatch.setitem(counts.OP_TARGETS, "gated_exchange", (2, 11, 0))
    assert "gated_exchange, contiguous: 3 launches, more than 2" in counts.ops_table().failures

    assert counts._judge_fusion(table := Table("", ()), "", "", 0.5, 0.74) == "**missed**: keeps over 70%"
    assert len(table.failures) == 1


@pytest.mark.parametrize("name", ["cmee-n", "trimodal-b0"])
def test_the_meta_devices_autocast_gives_every_layer_the_dtypes_that_cudas_does(name):
    import fusedet

    with torch.device("meta"):
        model, seen = fusedet.create_model(name, 1, stages=[4], fusion="add").eval(), []
    for layer in model.modules():
        if isinstance(layer, (torch.nn.Conv2d, torch.nn.Linear, torch.nn.BatchNorm2d, torch.nn.LayerNorm)):
            layer.register_forward_hook(lambda layer, inputs, out: seen.append((inputs[0].dtype, out.dtype)))

    def dtypes(device):
        for layer in model.modules():
            for own in (layer._parameters, layer._buffers):
                own |= {
                    key: torch.empty(x.shape, dtype=x.dtype, device=device) for key, x in own.items() if x is not None
                }
        seen.clear()
        with torch.no_grad(), fusedops.use_backend("torch"):
            model.features(torch.empty(2, len(model.config.channels), 64, 64, dtype=torch.bfloat16, device=device))
        return list(seen)

    with autocast(torch.bfloat16):
        found = dtypes("meta")
    with mock.patch("torch.cuda.is_available"), mock.patch("torch.cuda.is_bf16_supported"):
        real_autocast = torch.autocast("cuda", torch.bfloat16)
    with FakeTensorMode(), real_autocast:
        assert found == dtypes("cuda") and (torch.bfloat16, torch.bfloat16) in found


def test_the_check_on_first_use_reaches_every_kernel_of_a_real_step():
    with offline.recording("sm_90") as checked:
        for use in selfcheck.uses(torch.device("meta"), [torch.bfloat16]):
            for op, inputs in selfcheck.calls(use, "meta"):
                workloads.backward(as_tuple(op.call(*inputs)), inputs)
    stepped = {call.name for step in workloads.steps("sm_90", "bfloat16") for call in step.launches()}
    assert stepped - {call.name for call in checked} == {"warp_frames"}  # The trainer checks that one itself.


def test_every_card_gets_the_real_steps_and_the_bounds_get_their_shapes():
    usual = list(workloads.usual(["sm_80", "sm_90"]))
    steps = {(one.name, one.architecture) for one in usual if one.name in workloads.DETECTORS}
    assert len(steps) == 2 * len(workloads.DETECTORS) and set(usual) < set(workloads.wide(["sm_80", "sm_90"]))
    bounded = {(one.name, one.shape, one.layout) for one in usual if one.is_bounded}
    assert {(ATTENTION, (6400, 8, width), "channels_last") for width in (8, 16, 32)} < bounded
    assert {("dynamic_dilated_conv", (256, 80, 80), layout) for layout in ("contiguous", "channels_last")} < bounded


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("CompilationError: no", "doesn't compile"),
        (sass.Code(255, 8, 0, 16, True), "spills 8 bytes"),
        (sass.Code(99, 0, 101_377, 16, True), "shared memory"),
        (sass.Code(99, 0, 0, 16, False), "no tensor cores"),
    ],
)
def test_each_kind_of_fault_fails(code, problem):
    workload = workloads.Workload(ATTENTION, (400, 8, 32), "channels_last", "float16", "sm_86")
    (failure,) = builds.problems(workload, builds.Compiled(code, multiplies=True))
    assert problem in failure


@pytest.mark.parametrize("words", [["--write"], ["--counts", "--only", "x"], ["--jobs", "0"]])
def test_options_that_would_be_ignored_are_refused(words, capsys):
    assert main(["audit", *words]) == 2 and words[-2:][0] in capsys.readouterr().err


def test_the_command_compiles_without_a_gpu_and_catches_a_real_spill(tmp_path):
    key = "depthwise_backward/channels_last/32"
    tuning = tmp_path / "tuning.json"
    tuning.write_text(json.dumps({"sm_86": {"configs": {key: configs.defaults()[key] | {"warps": 32}}}}))
    options = ["--arch", "sm_86", "--only", "depthwise_conv3x3", "--jobs", "1"]
    command = [sys.executable, "-m", "kernels_bench", "audit", *options]
    result = subprocess.run(command, env=os.environ | {"FUSEDOPS_TUNING": str(tuning)}, capture_output=True, text=True)
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert result.returncode == 1 and "| depthwise_forward " in result.stdout
    assert len(failures) == 1 and "depthwise_backward" in failures[0] and "spills" in failures[0]
