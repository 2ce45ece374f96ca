"""Compiles every kernel at the detectors' shapes, for each card, and checks what comes out."""

import functools
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import fusedops
from fusedops.nn import functional
from fusedops.runtime.layout import to_tokens
from kernels_bench import cases
from kernels_bench.audit import bounds, sass
from kernels_bench.audit.counts import ATTENTION, FINISHING_KERNELS
from kernels_bench.audit.offline import SHARED_MEMORY, compile_for
from kernels_bench.audit.table import Table
from kernels_bench.audit.traffic import count
from kernels_bench.cases import BATCH, DTYPES, LAYOUTS, OPS, Setting

Call = tuple[Callable[..., Any], Sequence[Tensor]]


def _op(name: str) -> Callable[[Setting], Call]:
    return lambda setting: (OPS[name].ours, OPS[name].inputs(setting))


def _depthwise(activation: str | None) -> Callable[[Setting], Call]:
    convolve = functools.partial(functional.depthwise_conv3x3, activation=activation)
    return lambda s: (convolve, (s.map(), s.leaf(s.shape[1], 1, 3, 3), s.leaf(s.shape[1])))


def _layer_norm(setting: Setting) -> Call:
    batch, channels, height, width = setting.shape
    tokens = (to_tokens(setting.map()), setting.leaf(batch, height * width, channels))
    return functional.add_layer_norm, (*tokens, setting.leaf(channels), setting.leaf(channels))


def _batch_norm(training: bool, activation: str | None, adds: bool) -> Callable[[Setting], Call]:
    """As under autocast, with float32 weights and running statistics."""

    def make(s: Setting) -> Call:
        mean, variance, weight, bias = (torch.empty(s.shape[1], device=s.device) for _ in range(4))

        def call(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
            norm = (mean, variance, weight, bias, training)
            return fusedops.batch_norm_act(x, *norm, activation=activation, residual=residual)

        return call, (s.map(), weight.requires_grad_(), bias.requires_grad_(), *([s.map()] if adds else []))

    return make


_CMEE, _TRIMODAL = cases.CMEE_PAPER_MAPS, cases.TRIMODAL_B1_MAPS
_BOTH, _TOKENS = tuple(LAYOUTS), ("channels_last",)

# For each workload: how to call it, and at which shapes and layouts. The first shape is its headline.
WORKLOADS: dict[str, tuple[Callable[[Setting], Call], Sequence[tuple[int, ...]], Sequence[str]]] = {
    "hybrid_pool_diff_conv": (_op("hybrid_pool_diff_conv"), _CMEE, _BOTH),
    "hybrid_pool_diff_conv (dense)": (_op("hybrid_pool_diff_conv (dense)"), _CMEE[::2], _BOTH),
    "dynamic_dilated_conv": (_op("dynamic_dilated_conv"), _CMEE, _BOTH),
    "gated_exchange": (_op("gated_exchange"), (_CMEE[0], _TRIMODAL[3]), _BOTH),
    ATTENTION: (_op(ATTENTION), (*cases.CMEE_PAPER_ATTENTION, cases.TRIMODAL_B1_ATTENTION[1]), _TOKENS),
    f"{ATTENTION} (gated)": (
        lambda s: (cases.gated_attention, cases.gated_attention_inputs(s)),
        cases.TRIMODAL_B1_ATTENTION[:1],
        _TOKENS,
    ),
    "batch_norm_act": (_batch_norm(True, "silu", False), (_CMEE[0], (16, 256, 320)), _BOTH),
    "batch_norm_act (residual)": (_batch_norm(True, "silu", True), _CMEE[:1], _BOTH),
    "batch_norm_act (eval, ReLU)": (_batch_norm(False, "relu", False), _CMEE[:1], _BOTH),
    "EFEM": (lambda s: cases.build_block("EFEM", s), _CMEE[:1], _BOTH),
    "MSFFM": (lambda s: cases.build_block("MSFFM", s), _CMEE[:1], _BOTH),
    "MAGE": (lambda s: cases.build_block("MAGE", s), _TRIMODAL[:1], _BOTH),
    "depthwise_conv3x3": (_depthwise(None), _TRIMODAL[:1], _TOKENS),
    "depthwise_conv3x3 (relu)": (_depthwise("relu"), ((64, 80, 80),), _TOKENS),
    "depthwise_conv3x3 (gelu)": (_depthwise("gelu"), ((256, 80, 104),), _TOKENS),
    "add_layer_norm": (_layer_norm, _CMEE[::2], _BOTH),
}


@dataclass(frozen=True)
class Job:
    workload: str
    shape: tuple[int, ...]
    layout: str
    dtype: str
    architecture: str

    @property
    def variant(self) -> str:
        return f"width {self.shape[2]}" if ATTENTION in self.workload else self.layout

    def __str__(self) -> str:
        return f"{self.workload} at {self.shape}, {self.variant}, {self.dtype}, {self.architecture}"


@dataclass(frozen=True)
class Build:
    job: Job
    kernel: str
    code: sass.Code | str
    """Or the compiler's error."""
    bound: bounds.Bound | None = None


def jobs(architectures: Sequence[str], only: str) -> Iterator[Job]:
    for workload, (_, shapes, layouts) in WORKLOADS.items():
        if only in workload:
            for shape in shapes:
                for layout in layouts:
                    for dtype in DTYPES:
                        yield from (Job(workload, shape, layout, dtype, name) for name in architectures)


_read, _main_loop = functools.cache(sass.read), functools.cache(sass.main_loop)


def build(job: Job) -> list[Build]:
    make, shapes, _ = WORKLOADS[job.workload]
    setting = Setting((BATCH, *job.shape), DTYPES[job.dtype], job.layout)
    is_headline = job.shape == shapes[0] or ATTENTION in job.workload
    builds = []
    function, inputs = make(setting)
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    for call in count(function, inputs, parameters, job.architecture).kernels:
        name = call.name + (" (input gradient)" if call.named.get("pooled_grad") is not None else "")
        try:
            compiled = compile_for(job.architecture, call)
        except Exception as error:  # Triton's errors have no common base; any of them fails the audit.
            builds.append(Build(job, name, f"{type(error).__name__}: {error}"))
            continue
        bounded = is_headline and job.architecture == "sm_90" and job.dtype != "float32"
        builds.append(Build(job, name, _read(compiled), bounds.bound(call, _main_loop(compiled)) if bounded else None))
    return builds


def build_all(wanted: Sequence[Job], workers: int | None) -> list[Build]:
    # Fresh processes, since compiling for an absent card replaces Triton's driver for good.
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        return [one for builds in pool.map(build, wanted) for one in builds]


def problems(one: Build) -> Iterator[str]:
    code, job = one.code, one.job
    if isinstance(code, str):
        yield f"doesn't compile: {code}"
        return
    if code.spilled:
        yield f"spills {code.spilled} bytes a thread"
    if code.shared > SHARED_MEMORY[job.architecture]:
        yield f"needs {code.shared} bytes of shared memory, of {SHARED_MEMORY[job.architecture]}"
    if one.kernel.startswith("attention") and job.dtype != "float32" and not code.tensor_cores:
        yield "uses no tensor cores"


def kernels_table(builds: Sequence[Build], architectures: Sequence[str]) -> Table:
    table = Table(
        f"Kernels, worst over shapes. Registers are for {' / '.join(architectures)}; the rest is their worst.",
        ("kernel", "variant", "bits", "registers", "spilled", "shared", "widest load", "tensor cores"),
    )
    groups: dict[tuple[str, str, int], list[tuple[str, sass.Code]]] = defaultdict(list)
    for one in builds:
        table.failures += [f"{one.kernel} ({one.job}) {problem}" for problem in problems(one)]
        if not isinstance(one.code, str):
            variant = "" if one.kernel in FINISHING_KERNELS else one.job.variant
            groups[one.kernel, variant, 8 * DTYPES[one.job.dtype].itemsize].append((one.job.architecture, one.code))
    for key, group in sorted(groups.items()):
        codes = [code for _, code in group]
        registers = (max((code.registers for card, code in group if card == name), default=0) for name in architectures)
        worst = (max(c.spilled for c in codes), max(c.shared for c in codes), min(c.widest_load for c in codes))
        table.rows.append(
            (*key, " / ".join(map(str, registers)), *worst, "yes" if all(c.tensor_cores for c in codes) else "no")
        )
    return table


def bounds_table(builds: Sequence[Build]) -> Table:
    table = Table(
        "Lower bounds, not measurements: bfloat16, batch 16, on an H100. Instructions are the main loop's on sm_90,"
        " per output, or per score.",
        (
            "workload",
            "shape",
            "variant",
            "kernel",
            "instructions",
            *(f"{limit} µs" for limit in bounds.LIMITS),
            "bound by",
        ),
    )
    for one in builds:
        if (bound := one.bound) is None:
            continue
        job = one.job
        if failure := bounds.missed_target(one.kernel, job.layout, bound):
            table.failures.append(f"{one.kernel} ({job}) {failure}")
        if job.dtype == "bfloat16":
            times = (f"{bound.microseconds[limit]:.0f}" if bound.microseconds[limit] else "" for limit in bounds.LIMITS)
            shape = "x".join(map(str, job.shape))
            table.rows.append(
                (job.workload, shape, job.variant, one.kernel, f"{bound.instructions:.1f}", *times, bound.limit)
            )
    return table
