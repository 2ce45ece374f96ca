import json
from unittest import mock

import pytest

from fusedops.runtime import configs
from kernels_bench.__main__ import main
from kernels_bench.timing import meters


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(meters, "TURNS", 2)
    monkeypatch.setattr(meters, "EVICTION_BYTES", 1024)
    monkeypatch.setattr(meters, "gc", mock.Mock())
    for meter in (meters.Meter, meters.GpuMeter):
        monkeypatch.setattr(meter, "copy_bytes", 2**16)
        monkeypatch.setattr(meter, "matmul_side", 32)


@pytest.fixture
def bench(tmp_path):
    """Runs a timing command, and returns its exit code and its result file."""

    def run(*words, out="result.json", device="cpu"):
        path = tmp_path / out
        code = main([*map(str, words), "--device", device, "--seconds", "1e-6", "--out", str(path)])
        return code, json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.fixture
def table_path(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_TUNING", str(tmp_path / "table.json"))
    monkeypatch.setattr(configs, "SHIPPED", tmp_path / "shipped")
    configs.tuning.cache_clear()
    yield tmp_path / "table.json"
    configs.tuning.cache_clear()
