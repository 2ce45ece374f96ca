"""That the audit counts rightly and can fail. `make audit` runs it whole."""

import json
import os
import subprocess
import sys

import pytest
import torch

from fusedops.runtime import configs
from kernels_bench.cases import OPS, Setting
from tests.harness import needs_kernels

pytestmark = needs_kernels
pytest.importorskip("triton")

from kernels_bench.audit import builds, counts, sass  # noqa: E402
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


def test_the_networks_stay_within_their_counts():
    pytest.importorskip("torchvision")
    from kernels_bench.audit.networks import networks_table

    assert networks_table().failures == []


def test_our_kernels_are_counted_with_their_scratch():
    setting, op = Setting(counts.HEADLINE_MAP), OPS["gated_exchange"]
    traffic = count(op.ours, op.inputs(setting))
    assert [call.name for call in traffic.kernels] == ["exchange_forward", "exchange_backward", "sum_partials"]
    assert op.floor * setting.map_bytes < traffic.moved < 11 * setting.map_bytes


@pytest.mark.parametrize("table", [counts.ops_table, counts.blocks_table, counts.programs_table])
def test_the_counted_targets_hold(table):
    assert table().failures == []


def test_a_missed_target_fails(monkeypatch):
    monkeypatch.setitem(counts.OP_TARGETS, "gated_exchange", (2, 11, 0))
    assert "gated_exchange, contiguous: 3 launches, more than 2" in counts.ops_table().failures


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
    job = builds.Job(counts.ATTENTION, (400, 8, 32), "channels_last", "float16", "sm_86")
    (failure,) = builds.kernels_table([builds.Build(job, "attention_forward", code)], ["sm_86"]).failures
    assert problem in failure


def test_the_command_compiles_without_a_gpu_and_catches_a_real_spill(tmp_path):
    key = "depthwise_backward/channels_last/32"
    tuning = tmp_path / "tuning.json"
    tuning.write_text(json.dumps({"sm_90": {"configs": {key: configs.defaults()[key] | {"warps": 32}}}}))
    command = [sys.executable, "-m", "kernels_bench", "audit", "--arch", "sm_90", "--only", "(relu)", "--jobs", "1"]
    result = subprocess.run(command, env=os.environ | {"FUSEDOPS_TUNING": str(tuning)}, capture_output=True, text=True)
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert result.returncode == 1 and "| depthwise_forward " in result.stdout
    assert len(failures) == 1 and "depthwise_backward" in failures[0] and "spills" in failures[0]
