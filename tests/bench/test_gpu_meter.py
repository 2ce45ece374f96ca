"""The GPU's code path. Without a card, it runs the interpreter against stand-ins with torch.cuda's signatures."""

from unittest import mock

import pytest
import torch

from fusedops.runtime import memory
from kernels_bench.timing import meters, session
from kernels_bench.timing.errors import UNFINISHED
from kernels_bench.timing.trials import WrongResult

HAS_GPU = torch.cuda.is_available()
EXCHANGE = ("ops", "--shape", 8, 4, 8, "--only", "gated_exchange", "--layout", "contiguous", "--dtype", "bfloat16")
STAND_INS = (
    *("Stream", "stream", "current_stream", "Event", "CUDAGraph", "graph", "synchronize", "empty_cache"),
    *("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"),
)


@pytest.fixture
def cuda(monkeypatch):
    """The stand-ins, seen by the meter alone."""
    if HAS_GPU:
        pytest.skip("the real GPU is tested instead")
    cuda = mock.Mock(spec=STAND_INS)
    for name in STAND_INS:
        setattr(cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    cuda.stream.return_value = mock.MagicMock()
    cuda.graph.return_value.__exit__.return_value = None
    cuda.Event.return_value.elapsed_time.return_value = 2.0
    cuda.memory_allocated.return_value, cuda.max_memory_allocated.return_value = 100, 164
    monkeypatch.setattr(meters, "torch", mock.Mock(wraps=torch, cuda=cuda))
    monkeypatch.setattr(memory, "torch", meters.torch)
    meters.torch.device = lambda name: torch.device("cuda")
    monkeypatch.setattr(meters.GpuMeter, "device", "cpu")
    monkeypatch.setattr(session, "meter_for", lambda device, seconds: meters.GpuMeter(seconds))
    return cuda


def test_kernels_are_timed_from_python_and_as_graphs(bench, cuda, capsys):
    code, document = bench(*EXCHANGE, "--variants", "triton", "plain")
    assert code == 0
    for row in document["rows"]:
        for step in ("forward", "forward_backward"):
            figures = row["steps"][step]
            assert (figures["python"]["seconds"], figures["graph"]["seconds"], figures["peak_bytes"]) == (
                2e-3,
                2e-3,
                64,
            )
    assert [row["variant"] for row in document["rows"]] == ["triton", "plain"]
    assert cuda.graph.call_args.kwargs == {"stream": cuda.current_stream.return_value}
    assert "forward + backward, graph, ms" in capsys.readouterr().out


def test_a_capture_that_breaks_the_gpu_keeps_the_eager_times_and_asks_for_a_new_process(bench, cuda):
    cuda.graph.side_effect = cuda.empty_cache.side_effect = RuntimeError("CUDA error: illegal memory access")
    code, document = bench(*EXCHANGE, "--variants", "plain", "torch")
    (row,) = document["rows"]
    assert (code, row["status"], list(row["steps"]["forward"])) == (UNFINISHED, "failed", ["python", "peak_bytes"])

    cuda.graph.side_effect = cuda.empty_cache.side_effect = None
    code, document = bench(*EXCHANGE, "--variants", "plain", "torch")
    assert (code, [row["status"] for row in document["rows"]]) == (0, ["failed", "ok"])


def test_a_replay_that_computes_something_else_is_not_timed(cuda):
    results = iter([torch.ones(4), torch.zeros(4)])
    with pytest.raises(WrongResult, match="replay"):
        meters.GpuMeter(1e-6).time_graph(lambda: [next(results)])


def test_the_host_cost_has_the_plain_forms_beside_it(bench, cuda, monkeypatch):
    from kernels_bench.timing import launch_cost

    monkeypatch.setattr(launch_cost, "meter_for", session.meter_for)
    monkeypatch.setattr(launch_cost, "PLAIN", ["gated_exchange"])
    code, document = bench("launch")
    assert code == 0
    assert [(row["variant"], row["status"]) for row in document["rows"][:2]] == [("triton", "ok"), ("plain", "ok")]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_on_a_real_gpu(bench):
    code, document = bench(*EXCHANGE, "--variants", "triton", "plain", device="cuda")
    assert code == 0
    assert all(row["steps"]["forward_backward"]["graph"]["seconds"] > 0 for row in document["rows"])
