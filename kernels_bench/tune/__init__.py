"""Sweep the launch configs on this GPU, find where PyTorch is faster, and write the table that fusedops reads."""

import argparse
import fnmatch

from fusedops.runtime import configs, hardware
from kernels_bench import cases
from kernels_bench.timing import ops, session, tables
from kernels_bench.timing.errors import FAILED, Refusal
from kernels_bench.timing.meters import meter_for
from kernels_bench.tune import backends, sweep, table, workloads

STEPS = ("configs", "backends")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    session.add_run_options(parser, seconds=0.05)
    count = session.positive(int)
    only = "entries of default_configs.json, as patterns (default: */16, the 16-bit ones)"
    parser.add_argument("--only", nargs="+", default=["*/16"], metavar="PATTERN", help=only)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--rounds", type=count, default=2, help="the most moves away from a default")
    parser.add_argument("--batch", type=count, default=cases.BATCH)
    shape = "C H W of a map to tune for, in place of the detectors'; may be repeated"
    parser.add_argument("--shape", type=count, nargs=3, action="append", metavar="N", help=shape)
    parser.add_argument("--tokens", type=count, default=1600, help="for the attention's configs")


def run(arguments: argparse.Namespace) -> int:
    keys = list(configs.defaults())
    if unmatched := [pattern for pattern in arguments.only if not fnmatch.filter(keys, pattern)]:
        raise Refusal(f"no entry of default_configs.json matches {unmatched[0]!r}; one of them is {keys[0]!r}")
    keys = [key for key in keys if any(fnmatch.fnmatch(key, pattern) for pattern in arguments.only)]
    meter = meter_for(arguments.device, arguments.seconds)
    if not meter.times_kernels:
        raise Refusal("tune needs a GPU: the interpreter's times say nothing about a card")
    device = workloads.device_of(meter)
    if reason := hardware.why_kernels_cannot_run(device):
        raise Refusal(reason)

    architecture = hardware.architecture(device)
    table.update(architecture)  # A table that can't be written should fail now, not after the first sweep.
    sizes = {"batch": arguments.batch, "maps": arguments.shape, "tokens": arguments.tokens}
    log = session.open_log("tune", arguments, meter.method, sizes=sizes)

    def work() -> None:
        if "configs" in arguments.steps:
            attention = [(arguments.tokens, 8, width) for width in workloads.HEAD_WIDTHS]
            maps = arguments.shape or ops.DEFAULT_MAPS["cuda"]
            timed = workloads.timed_uses(meter, keys, arguments.batch, maps, attention)
            awkward = workloads.awkward_uses(meter, keys)
            for key in keys:
                if key not in timed:
                    print(f"{key}: no kernel reads this entry at these sizes")
                elif key not in log.document.setdefault("outcomes", {}):
                    sweep.Sweep(key, timed[key], awkward.get(key, []), meter, log).settle(
                        architecture, arguments.rounds
                    )
        if "backends" in arguments.steps:
            maps = arguments.shape or ops.ALL_MAPS
            uses = workloads.timed_uses(meter, keys, arguments.batch, maps, ops.ALL_ATTENTION)
            backends.compare([use.case for key in uses for use in uses[key]], meter, log, architecture)
        print(f"The table is {table.path_for(architecture)}")

    code = session.conduct(meter, log, work, tables.tuning)
    broken_default = any(outcome["default"] != "ok" for outcome in log.document.get("outcomes", {}).values())
    return code or (FAILED if broken_default else 0)
