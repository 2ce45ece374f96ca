"""bfloat16 arithmetic, two values to an instruction. A *pair* is an int32 that holds two, the first in its low half.

The interpreter has no assembly and no bfloat16, so there the same roundings are done by other means.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.runtime import hardware
from fusedops.runtime.layout import is_channels_last

INTERPRETED = tl.constexpr(hardware.is_interpreting())
ONES = tl.constexpr(0x3F803F80)

# Other cards have no such arithmetic, or so much float32 for their bandwidth that it gains nothing.
_GAINS_FROM_PAIRS = ("sm_80", "sm_90", "sm_100", "cpu", "meta")


def channel_pairs(*maps: Tensor) -> list[Tensor] | None:
    """Channels-last bfloat16 maps as (B, C / 2, H, W) pairs, or None unless all can be and the card gains by it."""

    def can_pair(x: Tensor) -> bool:
        steps = (x.shape[1], x.storage_offset(), x.data_ptr() // 2, x.stride(0), *x.stride()[2:])
        return x.dtype == torch.bfloat16 and is_channels_last(x) and x.stride(1) == 1 and not any(n % 2 for n in steps)

    if hardware.architecture(maps[0].device) not in _GAINS_FROM_PAIRS or not all(map(can_pair, maps)):
        return None
    pairs = [x.permute(0, 2, 3, 1).view(torch.int32).permute(0, 3, 1, 2) for x in maps]
    return pairs if all(map(is_channels_last, pairs)) else None


@triton.jit
def rounded(x):
    """The bfloat16 nearest to a float32, as a float32."""
    if INTERPRETED:
        bits = x.to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
    else:
        nearest = x.to(tl.bfloat16).to(tl.float32)
    return nearest


@triton.jit
def pair_of(first, second):
    return rounded(first).to(tl.int32, bitcast=True) >> 16 & 0xFFFF | rounded(second).to(tl.int32, bitcast=True)


@triton.jit
def halves(pair):
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _compiled_fma(a, b, c):
    """a * b + c, of pairs or of float32."""
    if a.dtype == tl.float32:
        result = tl.fma(a, b, c)
    else:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    return result


def _interpreted_fma(a, b, c):
    if a.dtype == tl.float32:
        return tl.fma(a, b, c)
    x, y, z = (torch.tensor(pairs.handle.data).view(torch.bfloat16).float() for pairs in (a, b, c))
    result = tl.tensor(a.handle.clone(), a.type)
    result.handle.data = (x * y + z).bfloat16().view(torch.int32).numpy()
    return result


fma = _interpreted_fma if INTERPRETED else _compiled_fma


@triton.jit
def one_where(condition, dtype: tl.constexpr):
    """1 or 0, as a pair or as a float32."""
    return tl.where(condition, ONES if dtype == tl.int32 else 1, 0).to(dtype)
