"""Climbs from one entry's default config to the fastest one nearby that gives the right numbers."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusedops.runtime import configs
from fusedops.runtime.configs import Config
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.results import Log, Row
from kernels_bench.timing.trials import Judge
from kernels_bench.tune import table
from kernels_bench.tune.precompile import precompile
from kernels_bench.tune.workloads import KERNELS, Use, overriding

# A smaller gain than this could be noise.
CLEAR_GAIN = 1.02
# Small fields that aren't all powers of two count steps. All others are sizes, which halve and double.
LARGEST_COUNT = 8


def neighbours(config: Config) -> Iterator[Config]:
    """The configs one step away in one field. What a step is follows from that field's values among the defaults."""
    for field, value in config.items():
        seen = {other[field] for other in configs.defaults().values() if field in other} | {value}
        if seen <= {0, 1} and (isinstance(value, bool) or 0 in seen):  # A switch.
            others = [type(value)(not value)]
        elif max(seen) <= LARGEST_COUNT and any(number & (number - 1) or number == 0 for number in seen):
            others = [value - 1, value + 1]
        else:
            others = [value // 2, max(2 * value, 1)]
        yield from (config | {field: other} for other in others if other >= min(1, *seen) and other != value)


def describe(config: Config) -> str:
    return " ".join(f"{field}={value}" for field, value in config.items())


class Sweep:
    def __init__(self, key: str, timed: Sequence[Use], awkward: Sequence[Use], meter: Meter, log: Log) -> None:
        self.key, self.meter, self.log = key, meter, log
        self.timed, self.awkward = (
            [(Judge(case), case.build(KERNELS, case.setting.dtype), step) for case, step in uses]
            for uses in (timed, awkward)
        )

    def settle(self, architecture: str, rounds: int) -> None:
        """Search, and write the outcome to the table and the log."""
        default = best = configs.defaults()[self.key]
        # What an earlier sweep found competes too, so that another sweep can't lose it.
        earlier = default | configs.tuning(architecture).configs.get(self.key, {})
        candidates = [default, *([earlier] if earlier.keys() == default.keys() else []), *neighbours(default)]
        for _ in range(rounds):
            self.log.mind_the_time()
            steps = [trial.steps[step] for _, trial, step in self.timed]
            precompile(functools.partial(self._run, config, step) for config in candidates for step in steps)
            faster = [config for config in candidates if self._seconds(config) * CLEAR_GAIN < self._seconds(best)]
            winner = next(filter(self._handles_awkward_calls, sorted(faster, key=self._seconds)), None)
            if winner is None:
                break
            best, candidates = winner, list(neighbours(winner))

        table.update(architecture, {self.key: best})
        rows = [row for row in self.log.rows if row["name"] == self.key]
        self.log.document["outcomes"][self.key] = {
            "config": describe(best),
            "default": self._row(default)["status"],
            "speedup": self._seconds(default) / self._seconds(best) if self._row(default)["status"] == "ok" else None,
            "tried": len({row["variant"] for row in rows}),
            "rejected": sum(row["status"] != "ok" for row in rows),
        }
        self.log.save()

    def _run(self, config: Config, call: Callable[[], Any]) -> Any:
        with overriding({self.key: config}) as asked:
            result = call()
        if self.key not in asked:
            raise RuntimeError(f"the launchers never asked for {self.key}, so this config was not the one that ran")
        return result

    def _check(self, config: Config, probes: Sequence[Any]) -> None:
        for judge, trial, _ in probes:
            judge.prepare()
            self._run(config, functools.partial(judge.check, trial))

    def _row(self, config: Config) -> Row:
        def measure(row: Row) -> None:
            self._check(config, self.timed)
            timers = [functools.partial(self.meter.time_graph, trial.steps[step]) for _, trial, step in self.timed]
            row["seconds"] = statistics.geometric_mean(self._run(config, timer)["seconds"] for timer in timers)

        labels = {"name": self.key, "variant": describe(config), "calls": "timed"}
        return self.log.row(labels, measure, self.meter.recover)

    def _seconds(self, config: Config) -> float:
        return self._row(config).get("seconds", float("inf"))

    def _handles_awkward_calls(self, config: Config) -> bool:
        def measure(row: Row) -> None:
            steps = [trial.steps["forward_backward"] for _, trial, _ in self.awkward]
            precompile(functools.partial(self._run, config, step) for step in steps)
            self._check(config, self.awkward)

        labels = {"name": self.key, "variant": describe(config), "calls": "awkward"}
        return self.log.row(labels, measure, self.meter.recover)["status"] == "ok"
