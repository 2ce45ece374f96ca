import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fusedops
from fusedops import __main__ as command
from fusedops import cases
from fusedops.runtime import launch, verdicts
from tests.harness import DEVICE, needs_kernels

BARE_IMPORT = """
import os, sys, warnings, logging, torch

def state():
    backends = torch.backends
    flags = backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32
    return dict(os.environ), list(warnings.filters), list(logging.root.handlers), flags, torch.get_rng_state().tolist()

sys.modules["triton"] = None
before, loaded = state(), set(sys.modules)
import fusedops
assert state() == before
heavy = {"torchvision", "timm", "fusedet", "matplotlib", "PIL", "typer", "yaml", "safetensors"}
assert not heavy & (set(sys.modules) - loaded)
x = torch.randn(1, 8, 6, 6)
fusedops.nn.MSFFM(8)(fusedops.nn.EFEM(8)(x)).sum().backward()
with fusedops.use_backend("triton"):
    fusedops.dynamic_dilated_conv(x)
"""


def test_import_needs_no_triton_or_compiler_and_changes_nothing():
    result = subprocess.run(
        [sys.executable, "-c", BARE_IMPORT], env=os.environ | {"PATH": ""}, capture_output=True, text=True
    )
    assert result.stderr.strip().endswith("can't run on the triton backend: Triton is not installed")


def run_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fusedops", "--dtype", "float16"])
    return command.main(), capsys.readouterr().out


def test_the_command_reports_and_passes(monkeypatch, capsys):
    status, text = run_command(monkeypatch, capsys)
    assert status == 0 and "All match." in text
    assert torch.__version__ in text and f"device: {DEVICE.type}" in text
    assert all(f"  {op}: " in text and f"ok       {op}" in text for op in cases.OP_NAMES)


def test_the_pytorch_forms_pass_the_command_in_every_dtype(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fusedops"])
    with fusedops.use_backend("torch"):
        assert command.main() == 0
    assert "Checking the PyTorch forms" in capsys.readouterr().out


@pytest.fixture
def miscompiled(monkeypatch, tmp_path):
    """Only one op is checked, and its kernel writes nothing but zeros."""
    monkeypatch.setattr(cases, "OP_NAMES", ("gated_exchange",))
    monkeypatch.setattr(verdicts, "known", {})
    monkeypatch.setenv("FUSEDOPS_CACHE", str(tmp_path))

    def write_zeros(kernel, programs, args, options):
        if kernel.__name__ == "exchange_forward":
            launch.map_tensors(torch.zero_, args[1])

    monkeypatch.setattr(launch, "interceptor", write_zeros)


@needs_kernels
def test_the_command_fails_on_a_mismatch(miscompiled, monkeypatch, capsys):
    status, text = run_command(monkeypatch, capsys)
    assert status == 1 and "MISMATCH gated_exchange" in text and "FUSEDOPS_BACKEND=torch" in text


@needs_kernels
def test_the_command_gives_the_remedy_when_a_kernel_does_not_compile(monkeypatch, capsys):
    monkeypatch.setattr(launch, "interceptor", mock.Mock(side_effect=OSError("ptxas died")))
    status, text = run_command(monkeypatch, capsys)
    assert status == 1 and "failed to run" in text and "FUSEDOPS_BACKEND=torch" in text
