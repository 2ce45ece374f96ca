"""What the audit compiles: real training steps and the table of ops, and for which cards."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.cases import ATTENTION, DTYPES, LAYOUTS, OP_NAMES, OPS, Setting, as_tuple, op_of
from fusedops.runtime.backend import WIDEST_FLOAT32_HEAD
from kernels_bench import cases
from kernels_bench.audit.autocast import autocast
from kernels_bench.audit.offline import Launch, recording
from kernels_bench.cases import BATCH

# Each detector's padded input.
DETECTORS = {"cmee-n": (512, 640), "cmee-paper": (640, 640), "trimodal-b1": (320, 416)}

HEADLINE_MAP = cases.CMEE_PAPER_MAPS[0]
HEADLINE_ATTENTION = (*cases.NARROW_ATTENTION, cases.TRIMODAL_B1_ATTENTION[1])
# An odd width takes the most registers: no columns share a mask or a vector.
ODD_MAP = cases.TRIMODAL_B1_MAPS[3]
# The others that `--wide` compiles for: smaller planes and the widest heads.
OTHER_MAPS = (*cases.CMEE_PAPER_MAPS[1:], ODD_MAP)
OTHER_ATTENTION = ((400, 8, 128),)

# The calls whose kernels have targets.
BOUNDED = (*OP_NAMES, *cases.PLAIN, "batch_norm_act (residual)", "sigmoid_gate (three uses)")

TARGET_CARD = "sm_90"
# It has the least shared memory, and of the others it is the first to spill.
TIGHTEST_CARD = "sm_86"


@dataclass(frozen=True)
class Workload:
    name: str
    """A detector, or an entry of the table of ops."""
    shape: tuple[int, ...]
    layout: str
    dtype: str
    architecture: str
    task: str = "training"

    @property
    def variant(self) -> str:
        return f"width {self.shape[2]}" if op_of(self.name) == ATTENTION else self.layout

    @property
    def is_bounded(self) -> bool:
        """Whether its kernels are held to their targets on an H100."""
        at_headline = self.shape in (HEADLINE_MAP, *HEADLINE_ATTENTION)
        return at_headline and self.architecture == TARGET_CARD and self.dtype == "bfloat16" and self.name in BOUNDED

    @property
    def is_tabled(self) -> bool:
        return self.is_bounded and self.name in cases.PLAIN and self.name in OP_NAMES

    def __str__(self) -> str:
        name = f"{self.name} {self.task}" if self.name in DETECTORS else self.name
        return f"{name} at {'x'.join(map(str, self.shape))}, {self.variant}, {self.dtype}, {self.architecture}"

    def launches(self) -> list[Launch]:
        with recording(self.architecture) as launches:
            (self._run_detector if self.name in DETECTORS else self._run_op)()
        return launches

    def _run_op(self) -> None:
        op = OPS[self.name]
        inputs = op.inputs(Setting((BATCH, *self.shape), DTYPES[self.dtype], self.layout, mixed=True))
        backward(as_tuple(op.call(*inputs)), inputs)

    def _run_detector(self) -> None:
        model, trains = detector(self.name), self.task == "training"
        pixels = Setting((BATCH, len(model.config.channels), *self.shape), DTYPES[self.dtype], self.layout).map()
        if trains:
            _augment(model, pixels.detach())
        with autocast(DTYPES[self.dtype]), torch.set_grad_enabled(trains):
            features = model.train(trains).features(pixels.detach())
        if trains:
            backward(features, list(model.parameters()))


def backward(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    torch.autograd.grad(outputs, leaves, [torch.empty_like(out) for out in outputs], allow_unused=True)


@functools.cache
def detector(name: str) -> Any:
    """As the trainer holds it: float32 weights, channels-last."""
    import fusedet

    with torch.device("meta"):
        model: Any = fusedet.create_model(name, 3)
    return model.to(memory_format=torch.channels_last)


def _augment(model: Any, out: Tensor) -> None:
    """From 8-bit frames, and from those of a 16-bit thermal camera."""
    from fusedet.training.augment.kernel import warp_into

    for depth in (torch.uint8, torch.uint16):
        planes = {
            name: out.new_empty(
                (BATCH, 512, 640, 3 if name == "rgb" else 1), dtype=depth if name == "thermal" else torch.uint8
            )
            for name in model.modalities
        }
        warp_into(out, planes, out.new_empty(1, dtype=torch.float32), model.mean, model.std)


def steps(architecture: str, dtype: str, tasks: Sequence[str] = ("training",)) -> Iterator[Workload]:
    for name, size in DETECTORS.items():
        yield from (Workload(name, size, "channels_last", dtype, architecture, task) for task in tasks)


def ops(architecture: str, dtype: str, names: Sequence[str] = tuple(OPS), wide: bool = False) -> Iterator[Workload]:
    for name in names:
        if op_of(name) == ATTENTION:
            # `auto` leaves wide float32 heads to SDPA.
            shapes = HEADLINE_ATTENTION + OTHER_ATTENTION * wide
            shapes = tuple(shape for shape in shapes if dtype != "float32" or shape[2] <= WIDEST_FLOAT32_HEAD)
            yield from (Workload(name, shape, "channels_last", dtype, architecture) for shape in shapes)
        else:
            for shape in (HEADLINE_MAP, *OTHER_MAPS * wide):
                yield from (Workload(name, shape, layout, dtype, architecture) for layout in LAYOUTS)


def usual(architectures: Sequence[str]) -> Iterator[Workload]:
    """Real steps on every card. Of the ops' many other calls, a share that CI can afford."""
    for card in architectures:
        yield from steps(card, "bfloat16", ("training", "inference") if card == TARGET_CARD else ("training",))
        yield from ops(card, "bfloat16", tuple(OPS if card == TARGET_CARD else cases.PLAIN))
        if card in (TARGET_CARD, TIGHTEST_CARD):
            yield from ops(card, "float32", OP_NAMES)
            yield from ops(card, "bfloat16", [ATTENTION, f"{ATTENTION} (gated)"], wide=True)
        if card == TARGET_CARD:
            yield from ops(card, "float16", OP_NAMES)
            odd = ops(card, "float16", [*OP_NAMES, "gate_inputs"], wide=True)
            yield from (one for one in odd if one.shape == ODD_MAP)


def wide(architectures: Sequence[str]) -> Iterator[Workload]:
    for card in architectures:
        for dtype in DTYPES:
            yield from steps(card, dtype, ("training", "inference"))
            yield from ops(card, dtype, wide=True)
