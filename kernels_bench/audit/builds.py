"""Compiles each distinct kernel that the workloads launch, and checks what comes out."""

import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fusedops.cases import DTYPES
from kernels_bench.audit import bounds, sass
from kernels_bench.audit.offline import SHARED_MEMORY, Launch, compile_for, specialisation
from kernels_bench.audit.table import Table
from kernels_bench.audit.workloads import Workload

Outcome = TypeVar("Outcome")


@dataclass
class Job:
    """One specialisation of a kernel for one card, and the first workload that launches it."""

    workload: Workload
    call: Launch
    bounded: list[tuple[int, Workload, Launch]] = field(default_factory=list)
    """Its launches that are held to a target, each with its place among all launches."""


@dataclass(frozen=True)
class Compiled:
    code: sass.Code | str
    """Or the compiler's error."""
    multiplies: bool = False
    main_loop: Any = None


Build = tuple[Job, Compiled]


def jobs(workloads: Iterable[Workload], only: str = "") -> list[Job]:
    """`only` is part of the name of a workload or a kernel."""
    found: dict[tuple[str, str], Job] = {}
    launches = ((workload, call) for workload in dict.fromkeys(workloads) for call in workload.launches())
    for place, (workload, call) in enumerate(launches):
        if only in workload.name or only in call.name:
            card = workload.architecture
            job = found.setdefault((card, specialisation(card, call)), Job(workload, call))
            job.bounded += [(place, workload, call)] * workload.is_bounded
    return list(found.values())


def inspect(job: Job) -> Compiled:
    try:
        compiled = compile_for(job.workload.architecture, job.call)
    except Exception as error:  # Triton's errors have no common base; any of them fails the audit.
        return Compiled(f"{type(error).__name__}: {error}")
    multiplies = "tt.dot" in compiled.asm["ttir"]
    return Compiled(sass.read(compiled), multiplies, sass.main_loop(compiled) if job.bounded else None)


_shared: list[Any] = []


def _do(index: int) -> Any:
    work, items = _shared
    return work(items[index])


def in_processes(work: Callable[[Any], Outcome], items: Sequence[Any], workers: int) -> Iterator[Outcome]:
    """Forked, since launches don't pickle, and since compiling for an absent card replaces Triton's driver for good."""
    _shared[:] = work, items
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("fork")) as pool:
        yield from pool.map(_do, range(len(items)))


def build_all(wanted: Sequence[Job], workers: int) -> list[Build]:
    return list(zip(wanted, in_processes(inspect, wanted, workers)))


def problems(workload: Workload, compiled: Compiled) -> Iterator[str]:
    code = compiled.code
    if isinstance(code, str):
        yield f"doesn't compile: {code}"
        return
    if code.spilled:
        yield f"spills {code.spilled} bytes a thread"
    if code.shared > SHARED_MEMORY[workload.architecture]:
        yield f"needs {code.shared} bytes of shared memory, of {SHARED_MEMORY[workload.architecture]}"
    if compiled.multiplies and workload.dtype != "float32" and not code.tensor_cores:
        yield "multiplies matrices with no tensor cores"
    if code.serialised and workload.dtype != "float32":
        yield "has its matrix products serialised by ptxas"


def kernels_table(builds: Sequence[Build], architectures: Sequence[str]) -> Table:
    table = Table(
        f"Kernels, worst over shapes. Registers are for {' / '.join(architectures)}; the rest is their worst.",
        ("kernel", "variant", "bits", "builds", "registers", "spilled", "shared", "widest load", "tensor cores"),
    )
    groups: dict[tuple[str, str, int], list[tuple[str, sass.Code]]] = defaultdict(list)
    for job, compiled in builds:
        kernel, workload = job.call.name, job.workload
        table.failures += [f"{kernel} ({workload}) {problem}" for problem in problems(workload, compiled)]
        if not isinstance(compiled.code, str):
            key = (kernel, workload.variant, 8 * DTYPES[workload.dtype].itemsize)
            groups[key].append((workload.architecture, compiled.code))
    for key, group in sorted(groups.items()):
        codes = [code for _, code in group]
        most = [max((code.registers for card, code in group if card == name), default="-") for name in architectures]
        worst = (max(c.spilled for c in codes), max(c.shared for c in codes), min(c.widest_load for c in codes))
        tensor_cores = "yes" if all(code.tensor_cores for code in codes) else "no"
        table.rows.append((*key, len(codes), " / ".join(map(str, most)), *worst, tensor_cores))
    return table


def bounds_table(builds: Sequence[Build]) -> Table:
    table = Table(
        "Lower bounds, not measurements: bfloat16, batch 16, on an H100. Instructions are the main loop's on sm_90,"
        " per output, or per score.",
        ("op", "case", "pass", "kernel", "instructions", "bound, µs", "bound by"),
    )
    launches = [(*one, compiled) for job, compiled in builds if compiled.main_loop for one in job.bounded]
    totals: dict[str, float] = defaultdict(float)
    for _, workload, call, compiled in sorted(launches, key=lambda one: one[0]):
        if (bound := bounds.bound(call, compiled.main_loop)) is None:
            continue
        if failure := bounds.missed_target(call.name, workload.layout, bound):
            table.failures.append(f"{call.name} ({workload}) {failure}")
        if workload.is_tabled:
            case = workload.layout if workload.variant == workload.layout else "x".join(map(str, workload.shape))
            least = bound.microseconds[bound.limit]
            totals[case] += least
            figures = (f"{bound.instructions:.1f}" if bound.instructions else "", f"{least:.0f}", bound.limit)
            table.rows.append((workload.name, case, "backward" if call.in_backward else "forward", call.name, *figures))
    for case, most in bounds.TOTAL_MICROSECONDS.items():
        table.require(totals[case] <= most, f"attention at {case} is bound to {totals[case]:.0f} µs, more than {most}")
    return table
