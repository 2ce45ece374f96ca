"""Where a kernel's taps fall once it is dilated. Dilations (1, 2, 4) put a 5x5 kernel's 75 taps on 57 pixels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

KERNEL_SIZES = (3, 5, 7)
POOLED_SIZE = 5

# The marching kernels hold a running sum in registers for every row within reach.
MAX_REACH = 64


def merged_taps(size: int, dilations: Sequence[int]) -> dict[tuple[int, int], list[int]]:
    """For each (row, column) offset that is read, the flat indices of the kernel entries that weigh it."""
    taps: dict[tuple[int, int], list[int]] = {}
    for dilation in dilations:
        for index in range(size * size):
            offset = ((index // size - size // 2) * dilation, (index % size - size // 2) * dilation)
            taps[offset] = [*taps.get(offset, []), index]
    return taps


class TapPlan(NamedTuple):
    """The taps as compile-time tables."""

    size: int
    dilations: tuple[int, ...]
    """Negative in a transposed plan."""
    reach: int
    groups: tuple[tuple[int, ...], ...]
    """The distinct sums of kernel entries; taps with the same sum share a register."""
    rows: tuple[tuple[tuple[int, int], ...], ...]
    """For each row offset from -reach to reach, its taps as (column offset, group)."""
    offsets: tuple[tuple[tuple[int, int], ...], ...]
    """For each group, the (row, column) offsets of its taps."""
    users: tuple[tuple[int, ...], ...]
    """For each kernel entry, the groups it is in, as often as it is in them."""


@functools.cache
def tap_plan(size: int, dilations: tuple[int, ...], transposed: bool = False) -> TapPlan:
    """`transposed` mirrors the offsets, which turns the convolution into its input's gradient."""
    sign, reach = -1 if transposed else 1, size // 2 * max(dilations)
    taps = {
        (sign * row, sign * column): tuple(entries) for (row, column), entries in merged_taps(size, dilations).items()
    }
    groups = tuple(dict.fromkeys(taps.values()))
    rows = tuple(
        tuple(sorted((column, groups.index(entries)) for (row, column), entries in taps.items() if row == offset))
        for offset in range(-reach, reach + 1)
    )
    offsets = tuple(tuple(offset for offset, entries in taps.items() if entries == group) for group in groups)
    users = tuple(
        tuple(index for index, group in enumerate(groups) for member in group if member == entry)
        for entry in range(size * size)
    )
    return TapPlan(size, tuple(sign * dilation for dilation in dilations), reach, groups, rows, offsets, users)
