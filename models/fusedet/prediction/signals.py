"""Ending in good order when the process is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _signals(*names: str) -> list[signal.Signals]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def stopping_in_order() -> Iterator[Callable[[], None]]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that files get closed.

    Yields a function to call before closing them. From then on nothing interrupts: not a second signal, nor the
    loader's alarm at the death of its workers, which were sent the first one too.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    before: dict[signal.Signals, Any] = {}

    def handle(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> None:
        for number in numbers:
            before.setdefault(number, signal.signal(number, handler))

    def shield() -> None:
        handle([*stops, *_signals("SIGINT", "SIGCHLD")], lambda number, frame: None)

    def stop(number: int, frame: Any) -> None:
        shield()
        raise SystemExit(128 + number)

    # One that is ignored, as under nohup, or that the caller handles, stays so.
    stops = [number for number in _signals("SIGTERM", "SIGHUP") if signal.getsignal(number) == signal.SIG_DFL]
    handle(stops, stop)
    try:
        yield shield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
