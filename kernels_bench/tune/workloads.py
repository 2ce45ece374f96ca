"""The calls that tuning runs. Which entries each one reads is found by watching its launchers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.gate_inputs import gate_inputs
from fusedops.nn import functional
from fusedops.runtime import configs
from kernels_bench import plain
from kernels_bench.cases import LAYOUTS, OPS, Op, Setting, gated_attention, gated_attention_inputs
from kernels_bench.timing.launch_cost import intercepted
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.ops import ATTENTION, op_case
from kernels_bench.timing.trials import Case
from kernels_bench.timing.variants import VARIANTS

HEAD_WIDTHS = (8, 16, 32, 64, 128)
KERNELS = VARIANTS["triton"]

# No side is a multiple of any tile, and the planes are on both sides of where the dynamic conv changes design.
AWKWARD_MAPS = ((48, 37, 43), (19, 9, 11))
AWKWARD_TOKENS = 203


class _GateInputs(torch.nn.Module):
    """`gate_inputs` takes layers; these two have no weights of their own."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = (torch.nn.Conv2d(1, 1, 1, device="meta") for _ in range(2))

    def forward(self, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        return gate_inputs(a, b, self.first, self.second)[2:]

    def with_weights(self, a: Tensor, b: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        return torch.func.functional_call(self, dict(zip(self.state_dict(), weights)), (a, b))


def _gate_inputs_inputs(setting: Setting) -> tuple[Tensor, ...]:
    channels = setting.shape[1]
    weight = setting.leaf(channels, 2 * channels, 1, 1, low=-1 / channels, high=1 / channels)
    # Six deviations from zero on either side, so that rounding flips no ReLU.
    bias = setting.leaf(channels).sign() * 3 * channels**-0.5
    return setting.map(), setting.map(), weight, bias, setting.leaf(2, channels, 1, 1), setting.leaf(2)


def _plain_gate_inputs(a: Tensor, b: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    joint = torch.cat([a, b], dim=1)
    summary = torch.cat([joint.mean((2, 3)), joint.flatten(2).max(2).values], dim=1)
    return summary, F.conv2d(F.conv2d(joint, weights[0], weights[1]).relu(), weights[2], weights[3])


def _plain_gated_attention(*inputs: Tensor, attend: plain.Attend) -> Sequence[Tensor]:
    attended = plain.cross_attention(inputs[:3], inputs[3:6], attend)
    return [residual + gate * out for residual, gate, out in zip(inputs[6:8], inputs[8:], attended)]


# Named as the ops name themselves to `auto`. The dense hybrid pooling shares the depthwise one's entries.
WORKLOADS = {name: op for name, op in OPS.items() if "dense" not in name} | {
    "depthwise_conv3x3": Op(
        lambda setting: (setting.map(), setting.leaf(setting.shape[1], 1, 3, 3), setting.leaf(setting.shape[1])),
        lambda x, weight, bias: functional.depthwise_conv3x3(x, weight, bias, "gelu"),
        lambda x, weight, bias: F.gelu(F.conv2d(x, weight, bias, padding=1, groups=len(weight))),
        5,
    ),
    "sigmoid_gate": Op(
        lambda setting: (setting.map(), setting.map()),
        functional.sigmoid_gate,
        lambda x, logits: x + x * logits.sigmoid(),
        8,
    ),
    "gate_inputs": Op(_gate_inputs_inputs, _GateInputs().with_weights, _plain_gate_inputs, 6),
}

# The epilogue needs more registers and shared memory than the bare attention does.
GATED_ATTENTION = Op(gated_attention_inputs, gated_attention, _plain_gated_attention, 28)


class Use(NamedTuple):
    case: Case
    step: str
    """The shortest step that holds every launch with the entry."""


def device_of(meter: Meter) -> torch.device:
    return torch.empty(0, device=meter.device).device


@contextmanager
def overriding(chosen: dict[str, configs.Config]) -> Iterator[list[str]]:
    """Give the launchers these configs, and list the entries that they ask for."""
    asked, look_up = [], configs.config

    def config(key: str, x: Tensor) -> configs.Config:
        asked.append(key)
        return chosen.get(key) or look_up(key, x)

    with KERNELS.scope(), mock.patch.object(configs, "config", config):
        yield asked


def timed_uses(
    meter: Meter, keys: Sequence[str], batch: int, maps: Sequence[Sequence[int]], attention: Sequence[Sequence[int]]
) -> dict[str, list[Use]]:
    return _uses(keys, _cases(WORKLOADS, meter, _dtypes(keys, torch.bfloat16), batch, maps, attention))


def awkward_uses(meter: Meter, keys: Sequence[str]) -> dict[str, list[Use]]:
    """Untimed calls that a config must also get right: ragged edges, the other 16-bit dtype, the attention's gates."""
    attention = [(AWKWARD_TOKENS, 3, width) for width in HEAD_WIDTHS]
    workloads = WORKLOADS | {ATTENTION: GATED_ATTENTION}
    return _uses(keys, _cases(workloads, meter, _dtypes(keys, torch.float16), 2, AWKWARD_MAPS, attention))


def _dtypes(keys: Sequence[str], half: torch.dtype) -> list[torch.dtype]:
    return [dtype for bits, dtype in (("/16", half), ("/32", torch.float32)) if any(key.endswith(bits) for key in keys)]


def _cases(
    workloads: dict[str, Op],
    meter: Meter,
    dtypes: Sequence[torch.dtype],
    batch: int,
    maps: Sequence[Sequence[int]],
    attention: Sequence[Sequence[int]],
) -> Iterator[Case]:
    for name, op in workloads.items():
        shapes, layouts = (attention, ["contiguous"]) if name == ATTENTION else (maps, list(LAYOUTS))
        for shape, dtype, layout in itertools.product(shapes, dtypes, layouts):
            yield op_case(name, op, Setting((batch, *shape), dtype, layout, meter.device), ["triton", "torch"])


def _uses(keys: Sequence[str], cases: Iterable[Case]) -> dict[str, list[Use]]:
    uses = defaultdict(list)
    for case in cases:
        steps, asked = case.build(KERNELS, case.setting.dtype).steps, {}
        for step, call in steps.items():
            with intercepted(), overriding({}) as asked[step]:
                call()
        for key in keys:
            if count := asked["forward_backward"].count(key):
                uses[key].append(Use(case, "forward" if asked["forward"].count(key) == count else "forward_backward"))
    return dict(uses)
