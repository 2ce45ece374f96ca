"""Tuning with real kernels, on the GPU or in the interpreter, and a timer that makes its times up."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fusedops
from fusedops import cases
from fusedops.runtime import backend, configs, hardware, launch
from kernels_bench import tune
from kernels_bench.timing import meters
from kernels_bench.timing.errors import REFUSED, UNFINISHED
from kernels_bench.tune import sweep, table, workloads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KEY = "sigmoid_gate/contiguous/16"
TUNE = ("tune", "--only", KEY, "--batch", 1, "--shape", 16, 8, 8)
DEFAULT = configs.defaults()[KEY]
MORE_WARPS, MORE_PIXELS = (DEFAULT | {field: 2 * DEFAULT[field]} for field in ("warps", "pixels"))


def a_map():
    return torch.empty(1, 16, 8, 8, dtype=torch.bfloat16, device=DEVICE)


class MadeUpMeter(meters.Meter):
    device, times_kernels = DEVICE, True

    def __init__(self):
        super().__init__(1e-6)
        self.by_config, self.by_backend = {}, {"triton": 1.0, "torch": 2.0}

    def samples(self, step, count):
        return [self.by_backend[fusedops.get_backend()]] * count

    def time_graph(self, step):
        step()
        return {"seconds": self.by_config.get(sweep.describe(configs.config(KEY, a_map())), 1.0)}

    def peak_bytes(self, step):
        return 1

    def prefer(self, *ranking):
        self.by_config = {sweep.describe(config): 0.5 + 0.1 * place for place, config in enumerate(ranking)}


@pytest.fixture
def meter(monkeypatch, table_path):
    meter = MadeUpMeter()
    monkeypatch.setattr(tune, "meter_for", lambda device, seconds: meter)
    monkeypatch.setattr(workloads, "AWKWARD_MAPS", ((5, 3, 7),))
    return meter


def test_the_fastest_config_reaches_the_launchers_and_other_entries_stay(bench, meter, table_path):
    architecture = hardware.architecture(a_map().device)
    others = {"configs": {"another_kernel/contiguous/16": {"warps": 1}}, "torch_ahead": ["kept"]}
    table_path.write_text(json.dumps({"sm_00": others, architecture: others}))
    both = MORE_WARPS | {"pixels": MORE_PIXELS["pixels"]}
    meter.prefer(both, MORE_WARPS)

    code, document = bench(*TUNE)
    assert (code, configs.config(KEY, a_map()), document["outcomes"][KEY]["speedup"]) == (0, both, pytest.approx(2))
    mine = {"configs": others["configs"] | {KEY: both}, "torch_ahead": ["kept"]}
    assert json.loads(table_path.read_text()) == {"sm_00": others, architecture: mine}

    bench(*TUNE, "--rounds", 1, "--steps", "configs", out="again.json")
    assert configs.config(KEY, a_map()) == both
    meter.prefer()
    bench(*TUNE, "--rounds", 1, "--steps", "configs", out="level.json")
    assert KEY not in configs.tuning(architecture).configs


@pytest.mark.parametrize(
    ("fault", "calls", "status"),
    [("wrong", "timed", "wrong"), ("ragged", "awkward", "wrong"), ("too large", "timed", "unsupported")],
)
def test_a_fast_config_that_is_wrong_or_does_not_fit_is_passed_over(bench, meter, monkeypatch, fault, calls, status):
    from triton.runtime.errors import OutOfResources

    from fusedops.frames import tiles

    def faulty_launch(kernel, programs, device, *args, **options):
        launch.launch(kernel, programs, device, *args, **options)
        if options["num_warps"] == MORE_WARPS["warps"] and launch.interceptor is None:
            if fault == "too large":
                raise OutOfResources(2**20, 2**16, "shared memory")
            tensors = []
            launch.map_tensors(tensors.append, args)
            if fault == "wrong" or tensors[-1].shape[3] % 2:
                tensors[-1][..., -1] = 0

    monkeypatch.setattr(tiles, "launch", faulty_launch)
    meter.prefer(MORE_WARPS, MORE_PIXELS)
    code, document = bench(*TUNE, "--rounds", 1, "--steps", "configs")
    assert (code, configs.config(KEY, a_map())) == (0, MORE_PIXELS)
    rejected = [(row["variant"], row["calls"], row["status"]) for row in document["rows"] if row["status"] != "ok"]
    assert rejected == [(sweep.describe(MORE_WARPS), calls, status)]


def test_auto_is_told_only_where_pytorch_is_clearly_faster(bench, meter):
    for run, (pytorch, ahead) in enumerate([(0.5, True), (0.95, False)]):
        meter.by_backend["torch"] = pytorch
        assert bench(*TUNE, "--steps", "backends", out=f"{run}.json")[0] == 0
        assert bool(backend._known_slower("sigmoid_gate", a_map())) == ahead
        assert not configs.torch_is_ahead("sigmoid_gate", a_map().repeat(4, 1, 1, 1))


@pytest.mark.parametrize("name", [name for name in cases.OP_NAMES if name != "add_layer_norm"])  # It has no configs.
def test_workloads_carry_the_names_and_tensors_that_auto_looks_up(name, monkeypatch):
    op = cases.OPS[name]
    inputs = op.inputs(cases.Setting((1, 16, 8, 8), device=DEVICE))
    monkeypatch.setattr(hardware, "is_gpu", lambda device: True)
    monkeypatch.setattr(hardware, "why_kernels_do_not_suit", lambda device: None)
    with mock.patch.object(configs, "torch_is_ahead", return_value=True) as asked:
        op.call(*inputs)
    assert asked.call_args.args == (name, inputs[0])


def test_an_overlay_changes_only_what_it_names_of_the_shipped_tuning(table_path, monkeypatch):
    card, other = hardware.architecture(a_map().device), KEY.replace("/16", "/32")
    with monkeypatch.context() as patch:
        patch.delenv("FUSEDOPS_TUNING")
        table.update(card, {KEY: MORE_WARPS, other: MORE_WARPS}, {"small": True, "tiny": True})
        assert configs.config(KEY, a_map()) == MORE_WARPS
    shipped = (configs.SHIPPED / f"{card}.json").read_text()

    table_path.write_text(json.dumps({card: {"configs": {KEY: {"pixels": 8}}}}))
    configs.tuning.cache_clear()
    assert configs.config(KEY, a_map()) == MORE_WARPS | {"pixels": 8}
    table.update(card, {KEY: DEFAULT}, {"small": False, "large": True})
    assert configs.tuning(card) == ({KEY: DEFAULT, other: MORE_WARPS}, {"tiny", "large"})
    assert (configs.SHIPPED / f"{card}.json").read_text() == shipped


@pytest.mark.parametrize("text", [None, "{", "[]", '{"sm_90": {"configs": {"key": 4}}}'])
def test_an_overlay_that_cannot_be_used_is_named(table_path, text):
    if text is not None:
        table_path.write_text(text)
    with pytest.raises(ValueError, match="FUSEDOPS_TUNING: .*table.json is not a tuning table"):
        configs.config(KEY, a_map())


def test_a_fields_steps_follow_from_its_values_among_the_defaults(monkeypatch):
    one, other = {"size": 4, "count": 2, "switch": 1, "share": 1}, {"size": 2, "count": 3, "switch": 0, "share": 0}
    monkeypatch.setattr(configs, "defaults", lambda: {"one": one, "other": other, "third": {"share": 2}})
    steps = [dict(config.items() - one.items()) for config in sweep.neighbours(one)]
    assert steps == [{"size": 2}, {"size": 8}, {"count": 1}, {"count": 3}, {"switch": 0}, {"share": 0}, {"share": 2}]


def test_every_default_entry_is_timed_and_checked_by_some_workload():
    keys, meter = list(configs.defaults()), MadeUpMeter()
    maps = [(16, *shape[1:]) for shape in tune.ops.DEFAULT_MAPS["cuda"]]
    timed = workloads.timed_uses(meter, keys, 1, maps, [(1100, 1, width) for width in workloads.HEAD_WIDTHS])
    assert set(timed) == set(workloads.awkward_uses(meter, keys)) == set(keys)
    assert {use.step for use in timed["exchange_forward/contiguous/16"]} == {"forward"}
    assert {use.step for use in timed["exchange_backward/contiguous/16"]} == {"forward_backward"}


def test_a_sweep_that_is_out_of_time_continues(bench, meter):
    meter.prefer(MORE_WARPS)
    assert bench(*TUNE, "--minutes", 1e-9)[0] == UNFINISHED
    assert configs.config(KEY, a_map()) == DEFAULT
    assert bench(*TUNE, "--rounds", 1)[0] == 0
    assert configs.config(KEY, a_map()) == MORE_WARPS


def test_refusals_leave_the_table_alone(bench, table_path, capsys, monkeypatch):
    table_path.write_text("not json")
    assert bench(*TUNE) == bench("tune", "--only", "typo/*") == (REFUSED, None)
    monkeypatch.setattr(tune, "meter_for", lambda device, seconds: MadeUpMeter())
    assert bench(*TUNE) == (REFUSED, None)
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("tune needs a GPU", "matches 'typo/*'", "is not a tuning table"))
    assert table_path.read_text() == "not json"


def test_precompiling_builds_forward_and_backward_and_survives_a_bad_config(tmp_path):
    script = f"""
import functools, torch, triton
from kernels_bench.audit.offline import _AbsentCard
from kernels_bench.cases import Setting
from kernels_bench.tune import precompile, workloads as w

triton.runtime.driver.set_active(_AbsentCard("sm_90"))
case = w.op_case("sigmoid_gate", w.OPS["sigmoid_gate"], Setting((1, 16, 8, 8), device="cpu"))
def call(config):
    with w.overriding({{{KEY!r}: config}}):
        case.build(w.KERNELS, torch.bfloat16).steps["forward_backward"]()
precompile.precompile(functools.partial(call, config) for config in [{DEFAULT | {"pixels": 3}}, {DEFAULT}])
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert sorted(path.stem for path in tmp_path.rglob("*.cubin")) == ["sigmoid_gate_backward", "sigmoid_gate_forward"]
