"""Compiles many kernels at once. One at a time, compiling would take most of a sweep."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from fusedops.runtime import hardware
from kernels_bench.timing.launch_cost import intercepted

MOST_THREADS = 16


def precompile(calls: Iterable[Callable[[], Any]]) -> None:
    """Compile what these calls would launch, and run none of it. A failure shows again when its call is measured."""
    import triton

    if hardware.is_interpreting():
        return
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for call in calls:
            with suppress(Exception):
                # Collected first: backward launches come from autograd's thread, where the mode is not active.
                for kernel, programs, args, options in _launches(call):
                    kernel.run(*args, grid=(programs,), warmup=True, **options)


def _launches(call: Callable[[], Any]) -> list[tuple[Any, ...]]:
    launches = []
    with intercepted(lambda *details: launches.append(details)):
        call()
    return launches
