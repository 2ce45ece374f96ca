"""Where a kernel's taps fall once it is dilated. Dilations (1, 2, 4) put a 5x5 kernel's 75 taps on 57 pixels."""

from collections.abc import Sequence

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
