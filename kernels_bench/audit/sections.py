"""The audit's tables by name, and their places in docs/audit.md."""

import argparse
import re
from collections.abc import Mapping, Sequence

import torch

from fusedops.runtime import hardware
from kernels_bench.audit import builds, counts, networks, workloads
from kernels_bench.audit.table import Table
from kernels_bench.timing import machine, results
from kernels_bench.timing.errors import Refusal

PAGE = machine.CHECKOUT / "docs" / "audit.md"
ON_THE_PAGE = ("ops", "blocks", "networks", "bounds")


def versions() -> str:
    torch_version, triton_version = (
        ".".join(str(v).split(".")[:2]) for v in (torch.__version__, hardware.triton_version())
    )
    return f"torch {torch_version}, Triton {triton_version}"


def counted(only_networks: bool = False) -> dict[str, Table]:
    makers = {"ops": counts.ops_table, "blocks": counts.blocks_table, "programs": counts.programs_table}
    return {name: make() for name, make in ({} if only_networks else makers).items()} | {
        "networks": networks.networks_table()
    }


def compiled(arguments: argparse.Namespace, cards: Sequence[str]) -> dict[str, Table]:
    if arguments.bounds:
        cards = [workloads.TARGET_CARD]
    chosen = (workloads.wide if arguments.wide else workloads.usual)(cards)
    jobs = builds.jobs((one for one in chosen if one.is_tabled or not arguments.bounds), arguments.only)
    if not jobs:
        raise Refusal(f"--only {arguments.only!r} is in the name of no detector, op or kernel")
    print(f"Compiling {len(jobs)} distinct kernels, a few seconds each until Triton has cached them.\n", flush=True)
    built = builds.build_all(jobs, arguments.jobs)
    return {"kernels": builds.kernels_table(built, cards), "bounds": builds.bounds_table(built)}


def with_tables(text: str, tables: Mapping[str, Table]) -> str:
    """The page's text, with what lies between each table's two marks replaced."""
    for name in filter(tables.__contains__, ON_THE_PAGE):
        start, end = f"<!-- The {name} table, written by `make docs`", f"<!-- End of the {name} table. -->"
        if not (found := re.search(f"{re.escape(start)}.*?{re.escape(end)}", text, re.DOTALL)):
            raise Refusal(f"{PAGE} has no place for the {name} table: it needs {start} --> and then {end}")
        written = f"{start} under {versions()}. -->\n\n{tables[name].markdown}\n\n{end}"
        text = text[: found.start()] + written + text[found.end() :]
    return text


def write(tables: Mapping[str, Table]) -> None:
    results.write_text(PAGE, with_tables(PAGE.read_text(encoding="utf-8"), tables))
    print(f"Wrote {PAGE}")
