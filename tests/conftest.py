import gc
import importlib
import logging
import os

import pytest
import torch

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# cuBLAS needs this before it will run under deterministic algorithms.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

# The suite runs in parallel processes, which would fight over threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)

# Read by those processes' glibc, which would hand each freed tensor back to the kernel and fault it in again.
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**30))

# Exact forms on a GPU must not round to TF32.
torch.backends.cudnn.allow_tf32 = False

# pytest gives every logger a handler, and with one on this logger torch.compile prints each graph that it makes.
if "TORCH_TRACE" not in os.environ:
    logging.getLogger("torch.__trace").addHandler = lambda handler: None


def pytest_collection_finish():
    importlib.import_module("tests.harness")  # It hastens the interpreter, for the detectors' tests too.
    # Tracing and interpreting make many small objects, and a full collection walks all that PyTorch has imported.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def own_verdicts(tmp_path_factory):
    """Tests spoil kernels on purpose, which the user's cache must not remember."""
    os.environ["FUSEDOPS_CACHE"] = str(tmp_path_factory.mktemp("fusedops"))


@pytest.fixture
def narrow_strips(monkeypatch):
    """For tests of what surrounds the kernels. The interpreter pays for each of a thread's columns, not for threads."""
    from fusedops.runtime import configs

    def narrowed(key, config):
        packs_pairs = key.startswith("dynamic_conv") and key.endswith("/16")
        is_strip = {"columns", "rows", "unroll"} <= config.keys() and not packs_pairs
        return config | {"columns": 1, "unroll": 1, "warps": 8} if is_strip else config

    if not torch.cuda.is_available():
        defaults = {key: narrowed(key, config) for key, config in configs.defaults().items()}
        monkeypatch.setattr(configs, "defaults", lambda: defaults)
