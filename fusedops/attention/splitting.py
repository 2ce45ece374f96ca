"""Pooled keys are too few to give every multiprocessor a block of them, so several programs share a block's queries."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.attention.frame import Grid, HeadViews, Place, find_place, head_views
from fusedops.runtime.launch import ceil_div

ENOUGH_PROGRAMS = 264  # Two for each of an H100's multiprocessors.
FEWEST_QUERIES = 128  # In a part, which must repay its partial sums.
LEAST_POOLING = 4  # With more keys for each query, the other kernels have as few programs.


def split(grid: Grid) -> int | None:
    """Multiply the programs of a grid over keys, if that pays, and say by how much."""
    queries, keys = max(grid.counts[:2]), max(grid.counts[2:])
    programs = grid.batch * grid.heads * sum(grid.blocks)
    parts = min(ceil_div(ENOUGH_PROGRAMS, max(programs, 1)), ceil_div(queries, FEWEST_QUERIES))
    if parts < 2 or queries < LEAST_POOLING * keys:
        return None
    grid.blocks = [blocks * parts for blocks in grid.blocks]
    return parts


def partial_sums(grads: Sequence[Tensor | None], parts: int) -> tuple[list[Tensor | None], Any]:
    """For both directions' keys and then values: a buffer of each part's sums, and the kernel's views of them."""
    buffers = [None if grad is None else grad.new_empty((parts, *grad.shape), dtype=torch.float32) for grad in grads]
    batches = [None if buffer is None else buffer.flatten(0, 1) for buffer in buffers]
    return buffers, (head_views(*batches[:2]), head_views(*batches[2:]))


@triton.jit
def find_part(batches, heads, keys_a, keys_b, parts, KEYS: tl.constexpr):
    place = find_place(batches, heads, tl.cdiv(keys_a, KEYS) * parts, tl.cdiv(keys_b, KEYS) * parts, 1)
    return Place(place.second, place.batch, place.head, place.block // parts), place.block % parts


@triton.jit
def share_of(queries, part, parts, QUERIES: tl.constexpr):
    """A part's first query and how many it has, which may be none."""
    most = tl.cdiv(queries, parts * QUERIES) * QUERIES
    return part * most, tl.maximum(tl.minimum(queries - part * most, most), 0)


@triton.jit
def from_token(views, first):
    step = first.to(tl.int64) * views.align
    pointers = (views.pointer[0] + step * views.token[0], views.pointer[1] + step * views.token[1])
    return HeadViews(pointers, views.batch, views.token, views.head, views.channel, views.align, views.present)


@triton.jit
def stacked(place, part, batches):
    return Place(place.second, place.batch + part * batches, place.head, place.block)
