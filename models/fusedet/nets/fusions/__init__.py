"""The fusions by name. A fusion takes two maps and returns one of the same shape, or (fused, next a, next b)."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor, nn

from fusedet.nets.config import ModelConfig
from fusedet.nets.fusions.cmee import CMEEFusion
from fusedops.nn import CMFFM, CSSA, GAFF, MAGE, BiTE

ENTRY_POINT_GROUP = "fusedet.fusions"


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
    """MAGE rectifies the streams, which carry on from there; `merge` makes one map of them."""

    def __init__(self, rectify: MAGE, merge: nn.Module) -> None:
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
        MAGE(width, combine="mean"), CMFFM(width, heads, reduction=1, attention="context")
    ),
    "cssa": lambda width, heads, config: CSSA(width),
    "gaff": lambda width, heads, config: GAFF(width),
    "add": lambda width, heads, config: Add(),
}
_BUILT_IN = tuple(_FUSIONS)


def register_fusion(name: str, factory: Callable[[int], nn.Module] | None = None) -> Any:
    """Make `factory(channels)` available as `fusion=name`. Without `factory`, this is a class decorator."""
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in fusion; choose another name")
    if factory is None:
        return lambda decorated: register_fusion(name, decorated)
    _FUSIONS[name] = lambda width, heads, config: factory(width)
    return factory


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def list_fusions() -> list[str]:
    """The built-in and registered fusions, and those that installed packages offer as entry points."""
    return list(dict.fromkeys([*_FUSIONS, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def check_fusion(name: str) -> None:
    if name not in _FUSIONS and name not in list_fusions():
        raise ValueError(f"unknown fusion {name!r}; choose from {', '.join(list_fusions())}, or register your own")


def build_fusion(config: ModelConfig, width: int, heads: int | None) -> nn.Module:
    if config.fusion not in _FUSIONS:
        register_fusion(config.fusion, entry_points(group=ENTRY_POINT_GROUP)[config.fusion].load())
    return _FUSIONS[config.fusion](width, heads, config)
