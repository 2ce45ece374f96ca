"""The cases of `kernels_bench ops` under pytest-benchmark: `pytest tests/bench/test_timings.py --benchmark-enable`.

Without that option each runs once, at a tiny size.
"""

import pytest
import torch

from kernels_bench.__main__ import parse
from kernels_bench.timing import meters, ops, results, tables
from kernels_bench.timing.trials import Judge
from kernels_bench.timing.variants import VARIANTS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def pytest_generate_tests(metafunc):
    timing = metafunc.config.getoption("benchmark_enable")
    chosen = ops.chosen_cases(
        parse(["ops"] if timing else ["ops", "--shape", "8", "4", "8", "--layout", "channels_last"])
    )
    pairs = [
        pytest.param(case, name, id=f"{tables.title(case.labels)}, {name}")
        for case in chosen
        for name in case.variants
        if (DEVICE == "cuda" or name != "triton") and (timing or not VARIANTS[name].compiled)
    ]
    metafunc.parametrize(("case", "variant"), pairs)


@pytest.mark.parametrize("step", ["forward", "forward_backward"])
def test_op(benchmark, case, variant, step):
    meters.meter_for(DEVICE, seconds=1)  # Refuses to time the interpreter.
    if VARIANTS[variant].compiled:
        torch.compiler.reset()
    judge, outcome = Judge(case), {"status": "ok"}
    judge.prepare()

    def call():
        trial.steps[step]()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    with VARIANTS[variant].scope():
        with results.noting_failure(outcome):
            trial = case.build(VARIANTS[variant], case.setting.dtype)
            benchmark.extra_info["error"] = judge.check(trial)
        if outcome["status"] in ("unsupported", "out of memory") and variant not in ("triton", "torch"):
            pytest.skip(outcome["reason"])
        assert outcome == {"status": "ok"}
        benchmark.group = f"{tables.title(case.labels)}, {step}"
        benchmark(call)
