"""Checks, then measures, each variant of a case."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kernels_bench.timing.meters import Meter, summarise
from kernels_bench.timing.results import Log, Row, noting_failure
from kernels_bench.timing.trials import Case, Judge, Trial
from kernels_bench.timing.variants import VARIANTS


def run_case(case: Case, meter: Meter, log: Log, graphs: bool = True) -> None:
    """Add a row for each variant that this meter may time and the log lacks."""
    judge = Judge(case)
    names = [name for name in dict.fromkeys(case.variants) if meter.times_kernels or VARIANTS[name].backend != "triton"]
    details = {"status": "ok", "main_step": case.main_step, "work": case.work}
    wanted = [case.labels | {"variant": name} for name in names]
    missing: list[Row] = [labels | details | {"steps": {}} for labels in wanted if not log.find(labels)]
    for rows in [missing] if meter.takes_turns and missing else [[row] for row in missing]:
        log.mind_the_time()
        if any(VARIANTS[row["variant"]].compiled for row in rows):
            torch.compiler.reset()  # Past a few shapes of one function, torch.compile silently runs it eagerly.
        _measure(_checked(case, judge, rows), meter, graphs and meter.has_graphs)
        for row in rows:
            log.add(row)
        meter.recover()


def _checked(case: Case, judge: Judge, rows: Sequence[Row]) -> list[tuple[Row, Trial]]:
    passed = []
    for row in rows:
        variant = VARIANTS[row["variant"]]
        with noting_failure(row):
            judge.prepare()
            with variant.scope():
                trial = case.build(variant, case.setting.dtype)
                row["error"] = judge.check(trial)
            passed.append((row, trial))
    return passed


def _measure(entrants: Sequence[tuple[Row, Trial]], meter: Meter, graphs: bool) -> None:
    def sample(row: Row, call: Callable[[], Any], count: int) -> list[float]:
        with VARIANTS[row["variant"]].scope():
            return meter.samples(call, count)

    with noting_failure(*(row for row, _ in entrants)):
        for step in entrants[0][1].steps if entrants else ():
            samplers = [functools.partial(sample, row, trial.steps[step]) for row, trial in entrants]
            for (row, trial), timing in zip(entrants, summarise(samplers, meter.seconds)):
                with VARIANTS[row["variant"]].scope():
                    peak = trial.resident_bytes + meter.peak_bytes(trial.steps[step])
                row["steps"][step] = {"python": timing, "peak_bytes": peak}
        for row, trial in entrants if graphs else ():
            with VARIANTS[row["variant"]].scope():
                for step in trial.capturable:
                    row["steps"][step]["graph"] = meter.time_graph(trial.steps[step])
                for step, capture in trial.self_capturing.items():
                    row["steps"][step]["graph"] = meter.time(capture())


def seconds(row: Row | None, mode: str = "python") -> float | None:
    """The median time of a row's main step, called from "python" or replayed as a "graph", if it was measured."""
    if row is None or row["status"] == "wrong":
        return None
    return row["steps"].get(row["main_step"], {}).get(mode, {}).get("seconds")


def ours_failed(rows: Iterable[Row]) -> bool:
    """A baseline may fail, and anything may be too large for the card; our own forms must otherwise work."""
    return any(row["variant"] in ("triton", "torch") and row["status"] not in ("ok", "out of memory") for row in rows)
