"""Count and compile what the detectors' steps and the ops launch. Needs Triton but no GPU."""

import argparse
import os

from kernels_bench.timing.errors import FAILED, Refusal, require_detectors

CORE_ARCHITECTURES = ("sm_80", "sm_86", "sm_90")
ALL_ARCHITECTURES = (*CORE_ARCHITECTURES, "sm_100", "sm_120", "gfx942")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--counts", action="store_true", help="only count launches and bytes; compile nothing")
    what.add_argument("--networks", action="store_true", help="only count whole detectors")
    what.add_argument("--bounds", action="store_true", help="count, and compile only the kernels that have targets")
    what.add_argument("--all", action="store_true", help="also compile for sm_100, sm_120 and gfx942")
    what.add_argument("--wide", action="store_true", help="compile every op and step in every dtype, at more sizes")
    parser.add_argument("--arch", nargs="+", choices=ALL_ARCHITECTURES, help="compile for these cards")
    only = "count nothing, and compile only the workloads or kernels whose name has this"
    parser.add_argument("--only", default="", metavar="TEXT", help=only)
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="compiler processes")
    parser.add_argument("--write", action="store_true", help="with --counts or --bounds, put the tables in the docs")


def require_compiler() -> None:
    """Must come before Triton is imported."""
    os.environ.pop("TRITON_INTERPRET", None)  # The interpreter can't compile.
    import torch

    from fusedops.runtime import configs, hardware

    if reason := hardware.why_kernels_cannot_run(torch.device("meta")):
        raise Refusal(f"no kernel can be compiled: {reason}")
    try:
        configs.tuning(CORE_ARCHITECTURES[0])
    except ValueError as error:
        raise Refusal(str(error)) from error


def run(arguments: argparse.Namespace) -> int:
    compiles = not (arguments.counts or arguments.networks)
    if arguments.write and (arguments.only or not (arguments.counts or arguments.bounds)):
        raise Refusal("--write needs --counts or --bounds, and no --only")
    if (arguments.only and not compiles) or (arguments.arch and (arguments.bounds or not compiles)):
        raise Refusal("--only and --arch choose what is compiled, which the other options given here already fix")
    if arguments.jobs < 1:
        raise Refusal(f"--jobs must be at least 1, got {arguments.jobs}")
    require_compiler()
    require_detectors("the audit")
    from kernels_bench.audit import sections

    print(f"{sections.versions()}. Counted and compiled; nothing was timed.\n")
    tables = {} if arguments.only else sections.counted(only_networks=arguments.networks)
    print(*tables.values(), sep="\n", flush=True)
    if compiles:
        cards = arguments.arch or (ALL_ARCHITECTURES if arguments.all else CORE_ARCHITECTURES)
        compiled = sections.compiled(arguments, cards)
        print(*(table for table in compiled.values() if table.rows), sep="\n")
        tables |= compiled
    if arguments.write:
        sections.write(tables)

    failures = [failure for table in tables.values() for failure in table.failures]
    for failure in failures:
        print(f"FAILED: {failure}")
    print(f"The audit found {len(failures)} problems." if failures else "The audit passed.")
    return FAILED if failures else 0
