"""That the step can be a graph. On a GPU these runs capture real ones; elsewhere, see recording.py."""

import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file
from torch.utils import _pytree as pytree

import fusedet
from fusedet.training import capture, graphs, loop
from fusedet.training.rehearsal import Rehearsal
from fusedet.training.step import Step
from tests.detect.training.recording import READS, Calls, RecordedGraphs
from tests.detect.training.test_update import step_of
from tests.harness import DEVICE, ON_GPU

REPLAYED, EAGER = "is replayed as a CUDA graph", "runs eagerly, not as a CUDA graph"


@pytest.fixture
def both_ways(data, tiny, tmp_path, monkeypatch, capsys):
    """Trains eagerly and by default, requires the same result, and returns what the second run said."""
    if not ON_GPU:
        monkeypatch.setattr(graphs, "graphs_for", lambda device: RecordedGraphs)

    def train(data=data, compare=True, **options):
        options = tiny | {"epochs": 2, "evaluate": False, "device": DEVICE.type, "amp": "off", "stages": "4"} | options
        eager = fusedet.train(data, tmp_path / "eager", capture=False, **options)
        assert "graph" not in capsys.readouterr().out.replace(str(tmp_path), "")
        graphed = fusedet.train(data, tmp_path / "graphed", **options)
        if compare and ON_GPU:
            assert graphed["loss"] == pytest.approx(eager["loss"], rel=0.02)
        elif compare:
            files = (load_file(tmp_path / run / "checkpoint.safetensors") for run in ("eager", "graphed"))
            torch.testing.assert_close(*files, rtol=0, atol=0)
            assert graphed["loss"] == eager["loss"]
        return capsys.readouterr().out

    return train


@pytest.mark.parametrize(
    "options",
    [
        {"stages": "2,3,4"},
        {"fusion": "mage-bite", "recipe": "paper"},
        {"accumulate": 2, "batch": 2, "amp": "bf16"},
        {"amp": "fp16", "fusion": "add"},
        {"backbone": "test_resnet", "fusion": "cssa"},
        {"model": "trimodal-b0", "width": None, "size": 32, "batch": 2, "max_steps": 2, "recipe": "paper"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_replays_on_new_batches_and_rates_give_the_eager_steps(options, both_ways):
    before = RecordedGraphs.replays
    said = both_ways(**options)
    assert REPLAYED in said and EAGER not in said, said
    assert ON_GPU or RecordedGraphs.replays - before >= 4


def test_a_fuller_batch_is_captured_afresh(both_ways, data, tmp_path, monkeypatch):
    crowded = shutil.copytree(data, tmp_path / "data")
    (crowded / "labels/train/frame_00000.txt").write_text("0 .5 .5 .9 .9\n" * 70)
    slots = []

    def noted(step, batches, seed):
        slots.append(batches[0].mask.shape[1])
        return Rehearsal(step, batches, seed)

    monkeypatch.setattr(capture, "Rehearsal", noted)
    said = both_ways(crowded, compare=False, recipe="trimodal-paper", batch=2)
    assert slots == [64, 256] and EAGER not in said
    torch.testing.assert_close(*(load_file(tmp_path / run / "weights.safetensors") for run in ("eager", "graphed")))


class Sum(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, a, b):
        return a + b


class Vouched(Sum):
    capturable = True


class Reads(Vouched):
    def forward(self, a, b):
        return a + b / b.detach().abs().max().item()


class KeepsAValue(Vouched):
    """It reads in a way that no capture on a CPU notices, so only the comparison can."""

    def forward(self, a, b):
        return a * (b.detach().flatten()[:9] * 1e3).sin().sum().tolist() + b


@pytest.mark.parametrize(
    ("fusion", "outcome"),
    [
        (Sum, f"{EAGER}: the fusion mine does not set `capturable = True`"),
        (Vouched, REPLAYED),
        (Reads, f"{EAGER}: capture failed"),
        (KeepsAValue, f"{EAGER}: {'capture failed' if ON_GPU else 'a replay'}"),
    ],
)
def test_a_registered_fusion_is_captured_or_goes_eagerly_but_never_wrongly(fusion, outcome, both_ways):
    fusedet.register_fusion("mine", fusion)
    assert outcome in both_ways(fusion="mine")


class Tampered(RecordedGraphs):
    """Not replayed, but run with a hook on one tensor's gradient, or at another rate."""

    def __init__(self, spoil):
        self.spoil = spoil

    def __call__(self, part, *tensors):
        with self.spoil():
            return part(*tensors)


@pytest.mark.parametrize(
    ("fault", "double_3x3"),
    [
        (None, True),
        ("the gradient of backbone.fusions.3.efem.0.gate.1.bias", True),
        # One number, whose gradient the other layers' first weights happen to leave within bfloat16's noise.
        ("the gradient of backbone.fusions.3.efem.0.mix.bias", False),
        ("the weights", True),
    ],
)
def test_the_comparison_sees_one_small_weight_and_the_update_but_forgives_a_rounding(fault, double_3x3, data):
    step, frames = step_of(amp=torch.bfloat16, double_3x3=double_3x3), fusedet.open_dataset(data)
    batch = step.model.batch(*zip(*(frames[index] for index in range(4))))
    step.schedule(1.0)

    def one_rounding_off(module, inputs, output):
        output.register_hook(lambda grad: torch.where(grad == grad.max(), grad * (1 + 2**-7), grad))

    @contextmanager
    def spoil():
        with step.model.head.predictors[0].register_forward_hook(one_rounding_off), ExitStack() as stack:
            if fault == "the weights":
                step.schedule(0.8)
                stack.callback(step.schedule, 1.0)
            elif fault:
                stack.enter_context(step.model.get_parameter(fault.split()[-1]).register_hook(torch.neg))
            yield

    assert Rehearsal(step, [batch], 0).fault_of(Tampered(spoil)) == fault


def test_what_a_step_asks_of_the_host(data, tiny, tmp_path, monkeypatch):
    """Counted in `train` itself, for the whole cmee-n, with the losses read after every step."""
    marks, updates, schedule, update = [], [], Step.schedule, Step.update

    def counted(self):
        start = len(recording.calls)
        update(self)
        updates.append(sum(not call[0].is_view for call in recording.calls[start:]))

    monkeypatch.setattr(Step, "schedule", lambda *a: marks.append(len(recording.calls)) or schedule(*a))
    monkeypatch.setattr(Step, "update", counted)
    monkeypatch.setattr(loop, "READ_SECONDS", 0)
    with Calls() as recording:
        fusedet.train(data, tmp_path, evaluate=False, **tiny | {"width": None, "stages": None, "epochs": 1, "batch": 2})

    def signature(func, args, kwargs, _):
        leaves = pytree.tree_leaves((args, kwargs))
        return func, str([(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves])

    seen = {signature(*call) for call in recording.calls[: marks[2]]}
    step = recording.calls[marks[2] : marks[3]]
    novel = Counter(call[0] for call in step if signature(*call) not in seen)
    assert not [call[0] for call in step if call[0].overloadpacket in READS]
    assert novel.total() <= 8, novel
    assert 100 < max(updates) <= 400
