import gc
import importlib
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

# Exact forms on a GPU must not round to TF32.
torch.backends.cudnn.allow_tf32 = False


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
