from pathlib import Path

import pytest
import torch

import fusedet
from fusedet.nets.cmee import CMEEDetector
from fusedet.nets.zoo import build_model, family_of
from fusedet.training import parity, setup

MSRS = Path(__file__).parents[4] / "shared" / "data" / "msrs"


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).double()


@pytest.fixture
def few_fused_norms(monkeypatch):
    build = CMEEDetector.__init__

    def spared(model, *args, **options):
        build(model, *args, **options)
        parity.spare_the_interpreter(model)

    if not torch.cuda.is_available():
        monkeypatch.setattr(CMEEDetector, "__init__", spared)


@pytest.mark.parametrize("name", ["cmee-n", "trimodal-b0"])
def test_the_kernels_move_the_weights_as_pytorch_does(name, data, tmp_path, few_fused_norms, narrow_strips):
    """Whole models on a GPU. The interpreter takes minutes over those, and gets two steps of one fused stage."""
    pytest.importorskip("triton")
    options = {"recipe": "paper", "size": 64, "batch": 2, "max_steps": 3, "evaluate": False, "amp": "off"}
    options |= {} if torch.cuda.is_available() else parity.SMALL[family_of(name)] | {"max_steps": 2}
    moved = {}
    for backend in ("triton", "torch"):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            fusedet.train(MSRS if MSRS.is_dir() else data, tmp_path / backend, name, backend=backend, **options)
        model = fusedet.load_model(tmp_path / backend)
        torch.manual_seed(0)
        moved[backend] = flat_weights(model) - flat_weights(build_model(model.config))
    difference = (moved["triton"] - moved["torch"]).norm() / moved["torch"].norm()
    assert 0 < moved["torch"].norm() < 1
    assert 0 < difference < 0.01


def test_wrong_kernels_stop_a_gpu_run_with_the_remedy(monkeypatch):
    def mismatch(device, dtypes):
        raise RuntimeError(f"wrong in {dtypes[-1]}; set FUSEDOPS_BACKEND=torch")

    monkeypatch.setattr(setup, "require_correct_kernels", mismatch)
    with pytest.raises(ValueError, match="bfloat16; set FUSEDOPS_BACKEND=torch"):
        setup.check_backend(torch.device("cuda"), torch.bfloat16)
