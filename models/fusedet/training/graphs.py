"""Parts of a step as CUDA graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from fusedet.cuda_streams import spare_streams

SPARE_STREAMS = 3


class Graphs:
    """A `Runner` that captures each part when it first meets it, and from then on replays it.

    The parts share their memory, so they must always run in the order in which they were captured.
    """

    def __init__(self) -> None:
        self._parts: dict[str, tuple[Callable[[], None], list[Tensor], Any]] = {}

    def __call__(self, part: Callable[..., Any], *tensors: Tensor) -> Any:
        if part.__name__ not in self._parts:
            inputs = [tensor.clone() for tensor in tensors]
            replay, outputs = self.capture(lambda: part(*inputs))
            self._parts[part.__name__] = replay, inputs, outputs
        replay, inputs, outputs = self._parts[part.__name__]
        for place, tensor in zip(inputs, tensors, strict=True):
            place.copy_(tensor)
        replay()
        return outputs

    def rehearse(self, part: Callable[..., Any], *tensors: Tensor) -> Any:
        """A `Runner` for the warm-up: it calls the part as a capture would, so that all is compiled and allocated."""
        raise NotImplementedError

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record the work without doing it. Returns what does it, and where its results then lie."""
        raise NotImplementedError


class CudaGraphs(Graphs):
    def __init__(self) -> None:
        super().__init__()
        self.pool = torch.cuda.graph_pool_handle()
        self.stream, *self.spare = (torch.cuda.Stream() for _ in range(1 + SPARE_STREAMS))

    @contextmanager
    def _on_own_streams(self) -> Iterator[None]:
        """The default stream can't be captured. Waiting on both sides keeps tensors that cross over safe."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream), spare_streams(self.spare):
            yield
        torch.cuda.synchronize()

    def rehearse(self, part: Callable[..., Any], *tensors: Tensor) -> Any:
        with self._on_own_streams(), _refusing_waits():
            return part(*tensors)

    def capture(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph, index = torch.cuda.CUDAGraph(), torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
        unspoilt = generator.clone_state()
        try:
            # Thread-local, since the loader's thread pins memory meanwhile.
            with self._on_own_streams(), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
                outputs = work()
        except Exception:
            # A capture that failed leaves the generator, and before torch 2.12 the allocator, believing it goes on.
            generator.graphsafe_set_state(unspoilt)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(index, self.pool)
            raise
        return graph.replay, outputs


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait on the host raises here, harmlessly. Within a capture it would also leak the graph's memory."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def graphs_for(device: torch.device) -> Callable[[], Graphs] | None:
    return CudaGraphs if device.type == "cuda" else None
