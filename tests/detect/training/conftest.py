import pytest

import fusedet
from fusedet.data import synthetic
from fusedet.training import folder


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing them takes longer than a tiny run's steps. `finished` is made before this, and has them."""
    monkeypatch.setattr(folder, "curves_png", lambda history: b"")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return synthetic.generate(tmp_path_factory.mktemp("pairs") / "day [and] night", train=8, val=5, size=64)


@pytest.fixture(scope="session")
def tiny():
    """Options for a run of a second or so: three epochs of two steps."""
    return {"width": 1 / 16, "size": 64, "stages": "3", "epochs": 3, "batch": 4, "device": "cpu"}


@pytest.fixture(scope="session")
def flags(tiny):
    return [f"--{name}={value}" for name, value in tiny.items()]


@pytest.fixture(scope="session")
def finished(data, tiny, tmp_path_factory):
    """An unbroken run. Tests that change it take a copy."""
    run = tmp_path_factory.mktemp("finished") / "run"
    fusedet.train(data, run, **tiny)
    return run
