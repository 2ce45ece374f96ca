"""The fusions by name. A fusion takes two maps and returns one of the same shape, or (fused, next a, next b)."""

import inspect
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor, nn

from fusedet.nets.config import ModelConfig
from fusedet.nets.fusions.cmee import CMEE_OPTIONS, CMEEFusion
from fusedops.nn import CFT, CMFFM, CSSA, GAFF, MAGE, BiTE, ICAFusion

ENTRY_POINT_GROUP = "fusedet.fusions"
_ATTENTION_OPTIONS = ("heads", "kv_stride")
FUSION_OPTIONS = (*_ATTENTION_OPTIONS, *CMEE_OPTIONS)


class Add(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b


class Project(nn.Conv2d):
    """A 1x1 convolution from both maps to one."""

    def __init__(self, channels: int) -> None:
        super().__init__(2 * channels, channels, 1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([a, b], dim=1))


class RectifyAndMerge(nn.Module):
    """`rectify` changes the streams, which carry on from there; `merge` makes one map of them."""

    def __init__(self, rectify: MAGE | CFT, merge: nn.Module) -> None:
        super().__init__()
        self.rectify = rectify
        self.merge = merge

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, b = self.rectify(a, b)
        return self.merge(a, b), a, b


_FUSIONS: dict[str, Callable[[int, int | None, ModelConfig], nn.Module]] = {
    "cmee": CMEEFusion,
    "mage-bite": lambda width, heads, config: RectifyAndMerge(
        MAGE(width), BiTE(width, heads, kv_stride=config.kv_stride)
    ),
    "mage": lambda width, heads, config: RectifyAndMerge(MAGE(width), Project(width)),
    "bite": lambda width, heads, config: BiTE(width, heads, kv_stride=config.kv_stride),
    "cmx": lambda width, heads, config: RectifyAndMerge(
        MAGE(width, combine="mean"), CMFFM(width, heads, reduction=1, attention="context", kv_stride=config.kv_stride)
    ),
    "cssa": lambda width, heads, config: CSSA(width),
    "gaff": lambda width, heads, config: GAFF(width),
    "add": lambda width, heads, config: Add(),
    "concat": lambda width, heads, config: Project(width),
    "cft": lambda width, heads, config: RectifyAndMerge(CFT(width, heads), Add()),
    "icafusion": lambda width, heads, config: ICAFusion(width, heads),
}
BUILT_IN = list(_FUSIONS)
# Users' stored weights may name their own version of one of these, so theirs replaces ours.
BASELINES = ("concat", "cft", "icafusion")
_OPTIONS: dict[str, tuple[str, ...]] = {
    "cmee": FUSION_OPTIONS,
    **dict.fromkeys(["mage-bite", "bite", "cmx"], _ATTENTION_OPTIONS),
    **dict.fromkeys(["cft", "icafusion"], ("heads",)),
}


def register_fusion(name: str, factory: Callable[[int], nn.Module] | None = None) -> Any:
    """Make `factory(channels)` available as `fusion=name`. Without `factory`, this is a class decorator.

    A factory with a parameter `heads` or `kv_stride` gets that option when it is set.
    """
    if name in BUILT_IN and name not in BASELINES:
        raise ValueError(f"{name!r} is a built-in fusion; choose another name")
    if factory is None:
        return lambda decorated: register_fusion(name, decorated)
    if name in BUILT_IN:
        BUILT_IN.remove(name)
    try:
        _OPTIONS[name] = tuple(key for key in _ATTENTION_OPTIONS if key in inspect.signature(factory).parameters)
    except ValueError:  # some compiled callables have no signature
        _OPTIONS[name] = ()
    _FUSIONS[name] = lambda width, heads, config: factory(width, **config.changed(_OPTIONS[name]))
    return factory


def list_fusions() -> list[str]:
    """The built-in and registered fusions, and those that installed packages offer as entry points."""
    return list(dict.fromkeys([*_FUSIONS, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def _load(name: str) -> None:
    is_open = name not in _FUSIONS or (name in BASELINES and name in BUILT_IN)
    if is_open and name in (offered := entry_points(group=ENTRY_POINT_GROUP)).names:
        register_fusion(name, offered[name].load())
    if name not in _FUSIONS:
        raise ValueError(f"unknown fusion {name!r}; choose from {', '.join(list_fusions())}, or register your own")


def options_unused_by(name: str) -> list[str]:
    """The options of other fusions that this one doesn't have."""
    _load(name)
    return [option for option in FUSION_OPTIONS if option not in _OPTIONS.get(name, ())]


def build_fusion(config: ModelConfig, width: int, heads: int | None) -> nn.Module:
    _load(config.fusion)
    return _FUSIONS[config.fusion](width, heads, config)
