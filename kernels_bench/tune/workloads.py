"""The calls that tuning runs. Which entries each one reads is found by watching its launchers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from fusedops.cases import ATTENTION, LAYOUTS, OP_NAMES, OPS, Setting, op_of
from fusedops.runtime import configs
from kernels_bench.timing.launch_cost import intercepted
from kernels_bench.timing.meters import Meter
from kernels_bench.timing.ops import op_case
from kernels_bench.timing.trials import Case
from kernels_bench.timing.variants import VARIANTS

HEAD_WIDTHS = (8, 16, 32, 64, 128)
KERNELS = VARIANTS["triton"]

# No side is a multiple of any tile, and the planes are on both sides of where the dynamic conv changes design.
# One width is even, since an odd one narrows some configs.
AWKWARD_MAPS = ((48, 37, 43), (48, 13, 42), (19, 9, 11))
AWKWARD_TOKENS = 1103  # Enough for the kernels of long rows.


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
    """Each entry's calls: its op's usual ones or, if those never read it, the first other in the table that does."""
    uses: dict[str, list[Use]] = {}
    # Which of attention's kernels does the work depends on the norms, so both cases are timed.
    usual = [*OP_NAMES, f"{ATTENTION} (large norms)"]
    for names in [usual, *([name] for name in OPS if name not in usual)]:
        for dtype in _dtypes(torch.bfloat16, torch.float16, unread := [key for key in keys if key not in uses]):
            uses = _uses(unread, _cases(names, meter, dtype, batch, maps, attention)) | uses
    return uses


def awkward_uses(meter: Meter, keys: Sequence[str]) -> dict[str, list[Use]]:
    """Untimed calls that a config must also get right: ragged edges, the other 16-bit dtype, and all of attention's."""
    attention = [(AWKWARD_TOKENS, 3, width) for width in HEAD_WIDTHS]
    names = [name for name in OPS if name in OP_NAMES or op_of(name) == ATTENTION]
    uses: dict[str, list[Use]] = {}
    for dtype in _dtypes(torch.float16, torch.bfloat16, keys):
        # Attention takes other paths in each dtype.
        for key, found in _uses(keys, _cases(names, meter, dtype, 2, AWKWARD_MAPS, attention)).items():
            if key not in uses or op_of(found[0].case.name) == ATTENTION:
                uses.setdefault(key, []).extend(found)
    return uses


def _dtypes(half: torch.dtype, other_half: torch.dtype, keys: Sequence[str]) -> list[torch.dtype]:
    narrow, wide = (any(key.endswith("/32") == ending for key in keys) for ending in (False, True))
    return [half, other_half] * narrow + [torch.float32] * wide


def _cases(
    names: Iterable[str],
    meter: Meter,
    dtype: torch.dtype,
    batch: int,
    maps: Sequence[Sequence[int]],
    attention: Sequence[Sequence[int]],
) -> Iterator[Case]:
    for name in names:
        shapes, layouts = (attention, ["contiguous"]) if op_of(name) == ATTENTION else (maps, list(LAYOUTS))
        for shape, layout in itertools.product(shapes, layouts):
            yield op_case(name, OPS[name], Setting((batch, *shape), dtype, layout, meter.device), ["triton", "torch"])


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
