"""Time the Python side of one call of each op, on tensors so small that nothing else counts."""

import argparse
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from fusedops.cases import OP_NAMES, OPS, Op, Setting
from fusedops.runtime import hardware, launch
from kernels_bench.cases import PLAIN
from kernels_bench.timing import session, tables
from kernels_bench.timing.errors import Refusal
from kernels_bench.timing.meters import meter_for, summarise
from kernels_bench.timing.ops import op_case
from kernels_bench.timing.results import Row
from kernels_bench.timing.variants import VARIANTS

SHAPE = (1, 16, 8, 8)
METHODS = {
    "cuda": "the host's clock, not waiting for the GPU; medians; Triton's launcher and the driver included",
    "cpu": "one thread; the process's CPU clock; medians; no kernel runs, so Triton's own launcher is excluded",
}
# What any call through autograd costs, for scale.
ONE_PYTORCH_CALL = Op(lambda setting: (setting.map(),), torch.neg)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_run_options(parser)


@contextmanager
def intercepted(on_launch: Callable[..., Any] = lambda *details: None) -> Iterator[None]:
    """Run the launchers, on any device, and hand their launches to `on_launch` in place of Triton."""
    with (
        mock.patch.object(launch, "interceptor", on_launch),
        mock.patch.object(hardware, "why_kernels_cannot_run", lambda device: None),
    ):
        yield


def run(arguments: argparse.Namespace) -> int:
    meter = meter_for(arguments.device, arguments.seconds)
    if hardware.triton_version() is None:
        raise Refusal("the launchers need Triton, which is not installed")
    log = session.open_log("launch", arguments, METHODS[arguments.device])
    setting = Setting(SHAPE, torch.bfloat16, "contiguous", arguments.device)

    def measure(op: Op, row: Row) -> None:
        row |= {"main_step": "forward_backward", "steps": {}}
        variant, launches = VARIANTS[row["variant"]], []
        with variant.scope():
            trial = op_case(row["name"], op, setting).build(variant, setting.dtype)
            with intercepted(lambda kernel, *details: launches.append(kernel)):
                trial.steps["forward_backward"]()
            row["launches"] = len(launches)
            with nullcontext() if meter.times_kernels else intercepted():
                for step, call in trial.steps.items():
                    row["steps"][step] = {
                        "python": summarise([functools.partial(meter.host_samples, call)], meter.seconds)[0]
                    }

    def work() -> None:
        # On a CPU, whatever PyTorch computes would count as host time: the plain forms, and the dense convolution.
        variants = ["triton", "plain"] if meter.times_kernels else ["triton"]
        calls = [(name, OPS[name], variant) for name in PLAIN if name in OP_NAMES for variant in variants]
        for name, op, variant in [*calls, ("torch.neg, for scale", ONE_PYTORCH_CALL, "plain")]:
            log.row({"name": name, "variant": variant}, functools.partial(measure, op), meter.recover)

    return session.conduct(meter, log, work, tables.launch_costs)
