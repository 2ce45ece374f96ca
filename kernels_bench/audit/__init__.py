"""Count and compile every kernel at the detectors' shapes. Needs Triton but no GPU."""

import argparse
import os

CORE_ARCHITECTURES = ("sm_80", "sm_86", "sm_90")
ALL_ARCHITECTURES = (*CORE_ARCHITECTURES, "sm_100", "sm_120", "gfx942")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cards = parser.add_mutually_exclusive_group()
    cards.add_argument("--all", action="store_true", help="also compile for sm_100, sm_120 and gfx942")
    cards.add_argument(
        "--arch", nargs="+", choices=ALL_ARCHITECTURES, default=CORE_ARCHITECTURES, help="compile for these"
    )
    cards.add_argument("--counts", action="store_true", help="only count launches and bytes; compile nothing")
    cards.add_argument("--networks", action="store_true", help="only count whole detectors; needs fusedet's packages")
    parser.add_argument("--only", default="", metavar="TEXT", help="compile only the workloads whose name has this")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="compiler processes")


def run(arguments: argparse.Namespace) -> int | str:
    os.environ.pop("TRITON_INTERPRET", None)  # The interpreter can't compile.
    import torch

    from fusedops.runtime import hardware

    if reason := hardware.why_kernels_cannot_run(torch.device("meta")):
        return f"The audit can't run: {reason}."
    from kernels_bench.audit import builds, counts

    architectures = ALL_ARCHITECTURES if arguments.all else arguments.arch
    jobs = list(builds.jobs(architectures, arguments.only))
    if not jobs:
        return f"--only {arguments.only!r} matches none of: {', '.join(builds.WORKLOADS)}"

    print(f"torch {torch.__version__}, triton {hardware.triton_version()}. Counted and compiled; nothing was timed.\n")
    if arguments.networks:
        from kernels_bench.audit.networks import networks_table

        tables = [networks_table()]
    else:
        tables = [counts.ops_table(), counts.blocks_table(), counts.programs_table()]
    print(*tables, sep="\n", flush=True)
    if not (arguments.counts or arguments.networks):
        print(f"Compiling {len(jobs)} cases. This takes minutes until Triton has cached them.\n", flush=True)
        built = builds.build_all(jobs, arguments.jobs)
        tables += [builds.kernels_table(built, architectures), builds.bounds_table(built)]
        print(*(table for table in tables[-2:] if table.rows), sep="\n")

    failures = [failure for table in tables for failure in table.failures]
    for failure in failures:
        print(f"FAILED: {failure}")
    print(f"The audit found {len(failures)} problems." if failures else "The audit passed.")
    return 1 if failures else 0
