"""How time and memory are measured on a CPU and on a GPU."""

import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import hardware, memory
from kernels_bench.timing.errors import Refusal, Unfinished
from kernels_bench.timing.trials import WrongResult, distance

Step = Callable[[], Sequence[Tensor]]
Timing = dict[str, Any]
# Makes this many calls, and returns the seconds that each took.
Sampler = Callable[[int], list[float]]

TURNS, MOST_SAMPLES_A_TURN = 7, 64
# Several times any card's L2 cache.
EVICTION_BYTES = 2**28
# A replay differs from an eager call only by the order of PyTorch's atomic sums.
REPLAY_TOLERANCE = 0.1


def summarise(samplers: Sequence[Sampler], seconds: float) -> list[Timing]:
    """For each, the median and quartiles of about `seconds` worth of calls. They take turns, to share any drift."""
    guesses = [max(sample(2)[-1], 1e-9) for sample in samplers]
    counts = [min(max(round(seconds / TURNS / guess), 1), MOST_SAMPLES_A_TURN) for guess in guesses]
    turns = [[sample(count) for sample, count in zip(samplers, counts)] for _ in range(1 + TURNS)]
    timings = []
    for taken in zip(*turns[1:]):  # The first turn is a warm-up.
        samples = [*itertools.chain(*taken)]
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        timings.append({"seconds": median, "quartiles": [low, high], "samples": len(samples)})
    return timings


def _clocked(clock: Callable[[], float], step: Callable[[], Any], count: int) -> list[float]:
    marks = [clock()]
    for _ in range(count):
        step()
        marks.append(clock())
    return [end - start for start, end in itertools.pairwise(marks)]


class Meter:
    """The CPU's meter. One thread and its own clock keep other processes out of the figures."""

    device = "cpu"
    method = (
        "one thread; the process's CPU clock; medians, with the variants taking turns; "
        "peak memory from PyTorch's allocation events"
    )
    times_kernels = has_graphs = False
    # Other load moves a CPU's speed from second to second. On a GPU, each variant needs all the memory instead.
    takes_turns = True
    copy_bytes, matmul_side = 2**27, 1024

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    @contextmanager
    def session(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def samples(self, step: Callable[[], Any], count: int) -> list[float]:
        return _clocked(time.process_time, step, count)

    def host_samples(self, step: Callable[[], Any], count: int) -> list[float]:
        """How long each call keeps Python busy."""
        return self.samples(step, count)

    def time(self, step: Callable[[], Any]) -> Timing:
        return summarise([functools.partial(self.samples, step)], self.seconds)[0]

    def time_graph(self, step: Step) -> Timing:
        raise NotImplementedError("CUDA graphs need a GPU")

    def peak_bytes(self, step: Step) -> int:
        return memory.peak_bytes(step, torch.device(self.device))

    def recover(self) -> None:
        """Free what a failed or finished measurement left behind."""
        gc.collect()


class GpuMeter(Meter):
    device = "cuda"
    method = (
        "CUDA events; medians; calls from Python run back to back, and graph replays each start with a cold L2 cache; "
        "peak memory from PyTorch's allocator"
    )
    times_kernels = has_graphs = True
    takes_turns = False
    copy_bytes, matmul_side = 2**30, 8192

    @contextmanager
    def session(self) -> Iterator[None]:
        # The default stream can't be captured, and autograd remembers the stream on which a leaf was first used.
        with torch.cuda.stream(torch.cuda.Stream()):
            yield

    def samples(self, step: Callable[[], Any], count: int) -> list[float]:
        return _device_samples(step, count)

    def host_samples(self, step: Callable[[], Any], count: int) -> list[float]:
        torch.cuda.synchronize()
        return _clocked(time.perf_counter, step, count)

    def time_graph(self, step: Step) -> Timing:
        expected = step()  # Also the warm-up: nothing may compile during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            replayed = step()
        graph.replay()
        if not (error := distance(replayed, expected)) <= REPLAY_TOLERANCE:
            raise WrongResult(f"a CUDA graph's replay is {error:.2g} from the eager result")
        # Reading evicts the inputs, and leaves no dirty lines for the timed call to write back.
        eviction = torch.ones(EVICTION_BYTES // 4, device=self.device)
        return summarise([lambda count: _device_samples(graph.replay, count, eviction.sum)], self.seconds)[0]

    def recover(self) -> None:
        gc.collect()
        try:
            torch.cuda.empty_cache()
            # An illegal access breaks every later call, and a failed capture the random generator.
            torch.rand(1, device=self.device).item()
        except RuntimeError as error:
            raise Unfinished(f"this process can't use the GPU any more: {error}") from error


def _device_samples(step: Callable[[], Any], count: int, prepare: Callable[[], Any] = lambda: None) -> list[float]:
    pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in pairs:
        prepare()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]


def meter_for(device: str, seconds: float) -> Meter:
    if device == "cpu":
        return Meter(seconds)
    if not torch.cuda.is_available():
        raise Refusal("--device cuda needs a GPU, and PyTorch finds none")
    if hardware.triton_version() and hardware.is_interpreting():
        raise Refusal("TRITON_INTERPRET is set, and the interpreter is never timed; unset it")
    return GpuMeter(seconds)
