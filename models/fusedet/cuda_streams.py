"""Running independent work side by side on a GPU. It pays inside a CUDA graph, where it costs the host nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
_spare: list[torch.cuda.Stream] = []


@contextmanager
def spare_streams(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Within the block, `side_by_side` uses these beside the current stream."""
    _spare[:] = streams
    try:
        yield
    finally:
        _spare.clear()


def side_by_side(calls: Sequence[Callable[[Tensor], Result]], inputs: Sequence[Tensor]) -> list[Result]:
    """Each call's result for its own input. Backward runs each on the stream that forward did."""
    if torch.compiler.is_compiling() or not _spare:
        return [call(x) for call, x in zip(calls, inputs)]
    main = torch.cuda.current_stream()
    streams = [main, *_spare][: len(calls)]
    for stream in streams[1:]:
        stream.wait_stream(main)
    results = []
    try:
        for index, (call, x) in enumerate(zip(calls, inputs)):
            stream = streams[index % len(streams)]
            with torch.cuda.stream(stream):
                results.append(result := call(x))
            if stream is not main:  # or the allocator may reuse these while the other stream still reads them
                x.record_stream(stream)
                if isinstance(result, Tensor):
                    result.record_stream(main)
    finally:  # a capture can't end while a stream is still apart
        for stream in streams[1:]:
            main.wait_stream(stream)
    return results
