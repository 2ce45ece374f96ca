"""A second pass that adds partial sums in a fixed order. It stands in for float atomics, so runs repeat bitwise."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime.launch import ceil_div, launch


class Job(NamedTuple):
    source: Any
    target: Any
    programs: Any
    kept: Any  # (size, source stride, target stride) of each axis that stays, fastest first.
    summed: Any  # (size, source stride, 0) of each axis that is summed.
    terms: Any  # Compile-time: the tile is terms x outputs.
    outputs: Any


def _hide(count: int) -> int:
    """Triton compiles anew when an integer in a tuple is 1 or a multiple of 16. This one never is."""
    return 2 * count + 3


@triton.jit
def _reveal(hidden):
    return hidden // 2 - 1


@triton.jit
def _locate(index, axes):
    """The source and target offsets of a flat index over `axes`, and whether it is in range."""
    source = tl.zeros(index.shape, tl.int64)
    target = source
    for axis in tl.static_range(len(axes)):
        size = _reveal(axes[axis][0])
        position = index
        if axis < len(axes) - 1:
            position, index = index % size, index // size
        source += position.to(tl.int64) * _reveal(axes[axis][1])
        target += position.to(tl.int64) * _reveal(axes[axis][2])
    return source, target, position < size


@triton.jit
def _sum_tile(job, program):
    source, target, wanted = _locate(program.to(tl.int64) * job.outputs + tl.arange(0, job.outputs), job.kept)
    count = 1
    for axis in tl.static_range(len(job.summed)):
        count *= _reveal(job.summed[axis][0])
    total = tl.zeros((job.terms, job.outputs), tl.float32)
    for first in range(0, count, job.terms):
        offsets, _, present = _locate(first + tl.arange(0, job.terms), job.summed)
        total += tl.load(job.source + offsets[:, None] + source[None, :], present[:, None] & wanted[None, :], 0.0)
    tl.store(job.target + target, tl.sum(total, 0), wanted)


@triton.jit
def sum_partials(jobs):
    """Each program sums a few outputs of one job; several small reductions share the launch."""
    program = tl.program_id(0)
    for index in tl.static_range(len(jobs)):
        programs = _reveal(jobs[index].programs)
        if (program >= 0) & (program < programs):
            _sum_tile(jobs[index], program)
        program -= programs


def sum_into(*pairs: tuple[Tensor | None, Tensor | None]) -> None:
    """For each (partials, target) that has a target, target = partials.sum_to_size(target.shape), in one launch."""
    jobs, programs = [], 0
    for source, target in pairs:
        if source is None or target is None or target.numel() == 0:
            continue
        count, *geometry = _geometry(source.shape, source.stride(), target.shape, target.stride())
        jobs.append(Job(source, target, _hide(count), *geometry))
        programs += count
    if jobs:
        launch(sum_partials, programs, jobs[0].source.device, tuple(jobs), num_warps=8)


@functools.lru_cache(maxsize=1024)
def _geometry(
    shape: Sequence[int], strides: Sequence[int], target_shape: Sequence[int], target_strides: Sequence[int]
) -> tuple[Any, ...]:
    missing = len(shape) - len(target_shape)
    kept, summed = [], []
    for size, stride, target_size, target_stride in zip(
        shape, strides, [1] * missing + [*target_shape], [0] * missing + [*target_strides]
    ):
        if target_size != 1:
            kept.append((size, stride, target_stride))
        elif size != 1:
            summed.append((size, stride, 0))
    kept, summed = (sorted(axes, key=lambda axis: axis[1]) or [(1, 0, 0)] for axes in (kept, summed))
    count, terms = (math.prod(axis[0] for axis in axes) for axes in (kept, summed))
    # Threads run along the outputs first, so few outputs leave them to read along a contiguous summed axis.
    if count == 1:
        tile = (2048, 1)
    elif terms <= 32:
        tile = (8, 256)
    else:
        tile = (256, 4) if summed[0][1] < kept[0][1] else (128, 16)
    hidden = (tuple(tuple(_hide(number) for number in axis) for axis in axes) for axes in (kept, summed))
    return ceil_div(count, tile[1]), *hidden, tl.constexpr(tile[0]), tl.constexpr(tile[1])
