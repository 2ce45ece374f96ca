"""What the attention kernels share: one grid over both directions, and strided access to a head's tokens.

Every tensor comes as a pair, one for each direction. A program picks its side of each pair at run time, so the two
directions share one launch and one copy of the code.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime import configs, hardware
from fusedops.runtime.launch import ceil_div, launch, next_power_of_2, register_limit

LOG2_E = tl.constexpr(1.4426950408889634)

attention_kernel = triton.jit(do_not_specialize=["batches", "queries_a", "queries_b", "keys_a", "keys_b"])


class HeadViews(NamedTuple):
    """Two (B, N, heads, d) tensors, as pairs of pointers and strides. The first three strides count vectors."""

    pointer: Any
    batch: Any
    token: Any
    head: Any
    channel: Any
    align: Any  # Compile-time: the elements in a vector.
    present: Any  # Compile-time: a side that has no tensor repeats the other's.


def head_views(first: Tensor | None, second: Tensor | None) -> HeadViews | None:
    a, b = first if first is not None else second, second if second is not None else first
    if a is None or b is None:
        return None
    strides_a, strides_b = a.stride(), b.stride()
    align = math.gcd(8, *strides_a[:3], *strides_b[:3])
    batch, token, head = ((left // align, right // align) for left, right in zip(strides_a[:3], strides_b[:3]))
    present = (tl.constexpr(first is not None), tl.constexpr(second is not None))
    return HeadViews((a, b), batch, token, head, (strides_a[3], strides_b[3]), tl.constexpr(align), present)


def gate_views(gates: Sequence[Tensor | None], queries: Sequence[Tensor]) -> HeadViews | None:
    first, second = (None if gate is None else gate.expand(q.shape) for gate, q in zip(gates, queries))
    if first is not None and second is not None and first.dtype != second.dtype:
        first, second = (gate.float().expand(q.shape) for gate, q in zip(gates, queries) if gate is not None)
    return head_views(first, second)


def head_config(name: str, q: Tensor) -> configs.Config:
    return configs.config(f"{name}/width{max(8, next_power_of_2(q.shape[3]))}/{8 * q.element_size()}", q)


class Grid:
    """The programs of the kernel `name`: for each direction, sample and head, one for each block of tokens."""

    def __init__(self, name: str, queries: Sequence[Tensor], keys: Sequence[Tensor], owns: str = "queries") -> None:
        q = queries[0]
        self.batch, _, self.heads, width = q.shape
        self.device, self.counts = q.device, [x.shape[1] for x in (*queries, *keys)]
        config = head_config(name, q)
        self.blocks = [ceil_div(x.shape[1], config[owns]) for x in (queries if owns == "queries" else keys)]
        self.options = {
            "QUERIES": config["queries"],
            "KEYS": config["keys"],
            "WIDTH": width,
            "PADDED": max(16, next_power_of_2(width)),
            "PRECISION": _precision(q),
            "num_warps": config["warps"],
            "num_stages": config["stages"],
        } | register_limit(q.device, config["warps"], config.get("registers"))

    def launch(self, kernel: Any, *args: Any, **options: Any) -> None:
        programs = self.batch * self.heads * sum(self.blocks)
        launch(kernel, programs, self.device, *args, self.batch, self.heads, *self.counts, **self.options, **options)


def _precision(q: Tensor) -> str:
    """How float32 products are done: in TF32 only if PyTorch's own may be, else to about float32's accuracy."""
    if q.dtype != torch.float32 or not hardware.architecture(q.device).startswith("sm_"):
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


class Place(NamedTuple):
    second: Any  # Whether this is the direction that b's queries take.
    batch: Any
    head: Any
    block: Any


@triton.jit
def find_place(batches, heads, count_a, count_b, BLOCK: tl.constexpr):
    """Blocks of one head are adjacent in the grid, so they find its tokens in the cache."""
    blocks_a, blocks_b = tl.cdiv(count_a, BLOCK), tl.cdiv(count_b, BLOCK)
    program = tl.program_id(0)
    second = program >= batches * heads * blocks_a
    program -= tl.where(second, batches * heads * blocks_a, 0)
    blocks = tl.where(second, blocks_b, blocks_a)
    return Place(
        second, (program // blocks // heads).to(tl.int64), (program // blocks % heads).to(tl.int64), program % blocks
    )


@triton.jit
def pick(pair, place):
    return tl.where(place.second, pair[1], pair[0])


@triton.jit
def is_present(views, place):
    return pick(views.present, place)


@triton.jit
def token_pointers(views, place, token, PADDED: tl.constexpr):
    """The (tokens, PADDED) pointers into this program's head, and the stride from one token to the next."""
    stride = pick(views.token, place).to(tl.int64) * views.align
    start = (place.batch * pick(views.batch, place) + place.head * pick(views.head, place)) * views.align
    channel = tl.arange(0, PADDED).to(tl.int64) * pick(views.channel, place)
    return pick(views.pointer, place) + start + (token.to(tl.int64)[:, None] * stride + channel[None, :]), stride


@triton.jit
def load_rows(pointers, wanted, WIDTH: tl.constexpr):
    """Rows of a head, zero-padded past WIDTH and where not `wanted`. None wants all."""
    if wanted is None and pointers.shape[1] == WIDTH:
        rows = tl.load(pointers)
    elif wanted is None:
        rows = tl.load(pointers, (tl.arange(0, pointers.shape[1]) < WIDTH)[None, :], 0.0)
    else:
        rows = tl.load(pointers, wanted[:, None] & (tl.arange(0, pointers.shape[1]) < WIDTH)[None, :], 0.0)
    return rows


@triton.jit
def load_tokens(views, place, token, count, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    return load_rows(token_pointers(views, place, token, PADDED)[0], (token < count) & is_present(views, place), WIDTH)


@triton.jit
def store_tokens(views, place, token, count, values, WIDTH: tl.constexpr):
    if views is not None:
        mask = ((token < count) & is_present(views, place))[:, None] & (tl.arange(0, values.shape[1]) < WIDTH)[None, :]
        tl.store(token_pointers(views, place, token, values.shape[1])[0], values, mask)


@triton.jit
def row_statistics(pair, place, heads, count):
    """Where this head's rows start in a pair of contiguous (B, heads, N) tensors."""
    return pick(pair, place) + (place.batch * heads + place.head) * count


@triton.jit
def sweep(
    step: tl.constexpr, state, own, streamed, place, count,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, PRECISION: tl.constexpr, HOIST: tl.constexpr = True,
):  # fmt: skip
    """Carry `state` through `step` for each block of two streamed tensors' tokens. Only the last pays for a mask."""
    token = tl.arange(0, BLOCK)
    left, left_stride = token_pointers(streamed[0], place, token, PADDED)
    right, right_stride = token_pointers(streamed[1], place, token, PADDED)
    whole = count // BLOCK * BLOCK
    for first in tl.range(0, whole, BLOCK, disable_licm=not HOIST):
        block = (left + first * left_stride, right + first * right_stride, first)
        state = step(state, own, block, None, WIDTH, PRECISION)
    if whole < count:
        last = (left + whole * left_stride, right + whole * right_stride, whole)
        state = step(state, own, last, whole + token < count, WIDTH, PRECISION)
    return state
