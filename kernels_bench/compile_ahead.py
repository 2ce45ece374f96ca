"""Fill Triton's cache, on all cores, with what the check, the detectors and the ops' benchmarks will launch."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedops import selfcheck
from fusedops.cases import OPS, Op, as_tuple
from fusedops.runtime import hardware
from kernels_bench import audit
from kernels_bench.timing import ops, session
from kernels_bench.timing.errors import FAILED, Refusal, require_detectors

if TYPE_CHECKING:
    from kernels_bench.audit.offline import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=audit.ALL_ARCHITECTURES, help="default: this machine's GPU")
    parser.add_argument("--jobs", type=session.positive(int), help="compiler processes (default: one for each core)")


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.arch or torch.cuda.is_available()):
        raise Refusal("there is no GPU to compile for; name one with --arch")
    audit.require_compiler()
    require_detectors("compile")
    from fusedet.devices import usable_cores
    from kernels_bench.audit import builds, offline

    card = arguments.arch or hardware.architecture(torch.device("cuda"))
    distinct = list({offline.specialisation(card, call): call for call in launches(card)}.values())
    workers = arguments.jobs or usable_cores()
    print(f"Compiling {len(distinct)} kernels for {card} in {workers} processes.", flush=True)
    errors = list(filter(None, builds.in_processes(functools.partial(_error_of, card), distinct, workers)))
    print(*errors, f"{len(distinct) - len(errors)} compiled, {len(errors)} failed.", sep="\n")
    return FAILED if errors else 0


def launches(card: str) -> Iterator["Launch"]:
    """In bfloat16, and in the order in which `all` needs them."""
    from kernels_bench.audit import offline, workloads

    def of(op: Op, inputs: Sequence[Tensor]) -> list["Launch"]:
        with offline.recording(card) as found:
            workloads.backward(as_tuple(op.call(*inputs)), inputs)
        return found

    for use in selfcheck.uses(torch.device("meta"), [torch.bfloat16]):
        for op, inputs in selfcheck.calls(use, "meta"):
            yield from of(op, inputs)
    for step in workloads.steps(card, "bfloat16", ("training", "inference")):
        yield from step.launches()
    ops.add_arguments(parser := argparse.ArgumentParser())
    for case in ops.chosen_cases(parser.parse_args(["--device", "cuda"])):
        yield from of(OPS[case.name], OPS[case.name].inputs(replace(case.setting, device="meta")))


def _error_of(card: str, call: "Launch") -> str | None:
    from kernels_bench.audit.offline import compile_for

    try:
        compile_for(card, call)
    except Exception as error:  # Triton's errors have no common base.
        return f"{call.name} doesn't compile: {type(error).__name__}: {error}"
    return None
