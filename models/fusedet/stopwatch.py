"""Where a command's time goes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PHASES = ("waiting", "stepping", "scoring", "saving")


class _Clock(threading.local):
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.running = False


_clock = _Clock()


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Count the block's time under `name`. Inside another phase, it counts under that one."""
    if _clock.running:
        yield
        return
    _clock.running, started = True, time.perf_counter()
    try:
        yield
    finally:
        _clock.running = False
        _clock.seconds[name] += time.perf_counter() - started


class Stopwatch:
    """The seconds since it was made: in each phase of this thread, and in "total"."""

    def __init__(self) -> None:
        self._start = self._now()

    @staticmethod
    def _now() -> dict[str, float]:
        return _clock.seconds | {"total": time.perf_counter()}

    def read(self) -> dict[str, float]:
        return {name: now - self._start[name] for name, now in self._now().items()}
