import logging
import threading
from types import SimpleNamespace

import pytest
import torch

import fusedops
from fusedops.runtime import backend, configs, first_use, hardware
from tests.harness import ON_GPU, launched, needs_kernels, random
from tests.ops.calls import OPS, each_op, inputs_of


def test_scopes_nest_and_end_even_on_an_error(monkeypatch):
    monkeypatch.setattr(backend, "_process_backend", "auto")
    fusedops.set_backend("torch")
    with fusedops.use_backend("triton"):
        with pytest.raises(KeyError), fusedops.use_backend("auto"):
            raise KeyError(fusedops.get_backend())
        assert fusedops.get_backend() == "triton"
    assert fusedops.get_backend() == "torch"


def test_a_scope_belongs_to_its_thread():
    seen = []
    with fusedops.use_backend("triton"):
        thread = threading.Thread(target=lambda: seen.append(fusedops.get_backend()))
        thread.start()
        thread.join()
    assert seen == ["auto"]


def test_an_unknown_backend_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of auto, triton, torch, got 'cuda'"):
        fusedops.set_backend("cuda")
    monkeypatch.setattr(backend, "_process_backend", "fast")
    with pytest.raises(ValueError, match="FUSEDOPS_BACKEND must be one of"):
        fusedops.get_backend()


@each_op
def test_auto_runs_the_kernels_only_on_a_gpu(name):
    with launched() as names:
        OPS[name](*inputs_of(name))
    assert bool(names) == ON_GPU


@needs_kernels
def test_triton_never_falls_back():
    with fusedops.use_backend("triton"), pytest.raises(RuntimeError, match="dynamic_dilated_conv.*got torch.float64"):
        fusedops.dynamic_dilated_conv(random(1, 1, 2, 2).double())


@pytest.fixture
def gpu_map(monkeypatch):
    """A stand-in for a map on a GPU, with a Triton that works."""
    monkeypatch.setattr(hardware, "_why_kernels_cannot_run", lambda device_type: None)
    monkeypatch.setattr(hardware, "is_interpreting", lambda: False)
    monkeypatch.setattr(backend, "_explained", set())
    monkeypatch.setattr(first_use, "objection", lambda op, x: None)
    x = torch.empty(2, 4, 8, 8)
    details = {name: getattr(x, name) for name in ("dtype", "shape", "stride", "numel", "element_size")}
    return SimpleNamespace(device=torch.device("cuda"), **details)


@pytest.mark.parametrize(
    ("card", "suits"), [("sm_75", False), ("sm_80", True), ("sm_120", True), ("gfx1100", False), ("gfx942", True)]
)
def test_auto_says_once_why_it_passes_over_the_kernels(gpu_map, monkeypatch, caplog, card, suits):
    monkeypatch.setattr(hardware, "assumed_architecture", card)
    with caplog.at_level(logging.WARNING, "fusedops"):
        assert [backend.runs_kernels(op, gpu_map) for op in ("gated_exchange", "sigmoid_gate")] == [suits] * 2
    assert [card in message for message in caplog.messages] == ([] if suits else [True])


def test_auto_follows_a_measurement_that_puts_pytorch_ahead(gpu_map, monkeypatch):
    monkeypatch.setattr(hardware, "assumed_architecture", "sm_90")
    tunings = {"sm_90": configs.Tuning({}, frozenset([configs.size_class("gated_exchange", gpu_map)]))}
    monkeypatch.setattr(configs, "tuning", tunings.get)
    assert not backend.runs_kernels("gated_exchange", gpu_map)
    assert backend.runs_kernels("dynamic_dilated_conv", gpu_map)
