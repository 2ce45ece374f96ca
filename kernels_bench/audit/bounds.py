"""Lower bounds on a kernel's time on an H100, from its main loop and its bytes."""

import math
from dataclasses import dataclass

from kernels_bench.audit.offline import Launch
from kernels_bench.audit.traffic import tensor_bytes

# What an H100 SXM can do in a microsecond: bytes copied, thread-instructions, exponentials, 16-bit matrix FLOPs.
LIMITS = {"bytes": 3.0e6, "instructions": 33e6, "exponentials": 3.9e6, "matmul": 800e6}

# The matrix products that each attention kernel does for a score.
PRODUCTS = {"forward": 2, "queries": 3, "keys": 4}

# For a whole forward and backward pass, by the case of the bounds table.
TOTAL_MICROSECONDS = {"6400x8x8": 4500}
DYNAMIC_CONV_INSTRUCTIONS = {"channels_last": 45, "contiguous": 40}
BOUND_BY_BYTES = (
    "batch_norm",
    "hybrid_pool",
    "dynamic_conv_pool",
    "exchange",
    "sigmoid_gate",
    "mean_max",
    "pixel_head",
    "add_maps",
)


@dataclass(frozen=True)
class Bound:
    instructions: float
    microseconds: dict[str, float]

    @property
    def limit(self) -> str:
        return max(self.microseconds, key=self.microseconds.__getitem__)


def _outputs_per_trip(call: Launch) -> int | None:
    """What one program produces in one trip round its main loop."""
    named = call.named
    for axes in (
        ("LANES", "COLUMNS", "UNROLL", "PLANES"),
        ("LANES", "COLUMNS", "UNROLL"),
        ("QUERIES", "KEYS"),
        ("CHANNELS", "PIXELS"),
        ("CHANNELS", "TOKENS"),
        ("CHANNELS", "COLUMNS", "UNROLL"),
    ):
        if all(axis in named for axis in axes):
            return math.prod(named[axis] for axis in axes)
    return 16 * 16 * named["ROWS"] if "banded" in call.name else None


def bound(call: Launch, main_loop: list[str]) -> Bound | None:
    """Halos, prologues and idle lanes are left out, so the true time can only be longer. Heads count as bounded."""
    per_trip, named = _outputs_per_trip(call), call.named
    if named.get("survey") is not None and call.name.startswith(("attention_survey", "attention_backward")):
        return _bound_of(0, bytes=tensor_bytes(call.tensors)) if call.tensors else None
    if per_trip is None:
        return None
    per_output = 32 * named["num_warps"] / per_trip
    instructions, work = len(main_loop) * per_output, {"bytes": float(tensor_bytes(call.tensors))}
    if call.name.startswith("attention"):
        outputs = named["batches"] * named["heads"] * sum(named[f"queries_{s}"] * named[f"keys_{s}"] for s in "ab")
        sums_apart = call.name == "attention_forward" and named["survey"] is not None and named["WIDTH"] > 8
        products = PRODUCTS[call.name.rpartition("_")[2]] + sums_apart
        exponentials = main_loop.count("MUFU.EX2") * per_output
        work |= {"exponentials": exponentials * outputs, "matmul": 2 * named["PADDED"] * products * outputs}
    else:
        outputs = call.tensors[0].numel() * named.get("PLANES", 1)
    return _bound_of(instructions, instructions=instructions * outputs, **work)


def _bound_of(per_output: float, **work: float) -> Bound:
    return Bound(per_output, {limit: work.get(limit, 0) / rate for limit, rate in LIMITS.items()})


def missed_target(kernel: str, layout: str, found: Bound) -> str | None:
    if kernel.startswith(BOUND_BY_BYTES):
        return None if found.limit == "bytes" else f"is bound by {found.limit}, not bytes"
    if kernel.startswith("dynamic_conv") and found.instructions > DYNAMIC_CONV_INSTRUCTIONS[layout]:
        return f"takes {found.instructions:.1f} instructions an output, more than {DYNAMIC_CONV_INSTRUCTIONS[layout]}"
    return None
