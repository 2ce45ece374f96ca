"""The launch configs: fixed defaults, then what ships tuned for an architecture, then the user's own tuning."""

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.runtime import hardware
from fusedops.runtime.layout import is_channels_last

Config = dict[str, int]
Entry = dict[str, Any]
"""{"configs": {key: config}, "torch_ahead": [size class, ...], "kernels_ahead": [size class, ...]}, each optional."""

DEFAULTS_PATH = Path(__file__).with_name("default_configs.json")
SHIPPED = Path(__file__).with_name("tuned")


class Tuning(NamedTuple):
    configs: dict[str, Config]
    torch_ahead: frozenset[str]


@functools.cache
def defaults() -> dict[str, Config]:
    return json.loads(DEFAULTS_PATH.read_text())


def shipped_path(architecture: str) -> Path:
    """It holds one `Entry`."""
    return SHIPPED / f"{architecture}.json"


def overlay_path() -> Path | None:
    """It holds an `Entry` for each architecture."""
    return Path(name) if (name := os.environ.get("FUSEDOPS_TUNING")) else None


def read_overlay(path: Path) -> dict[str, Entry]:
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"FUSEDOPS_TUNING: {path} is not a tuning table: {error}") from error
    if not isinstance(table, dict) or not all(map(_is_entry, table.values())):
        raise ValueError(f"FUSEDOPS_TUNING: {path} is not a tuning table: it must map each architecture to its entries")
    return table


def _is_entry(entry: Any) -> bool:
    tuned = entry.get("configs", {}) if isinstance(entry, dict) else None
    return isinstance(tuned, dict) and all(isinstance(fields, dict) for fields in tuned.values())


def shipped(architecture: str) -> Tuning:
    path = shipped_path(architecture)
    return _overlaid(Tuning({}, frozenset()), json.loads(path.read_bytes()) if path.exists() else {})


@functools.cache
def tuning(architecture: str) -> Tuning:
    path = overlay_path()
    return _overlaid(shipped(architecture), read_overlay(path).get(architecture, {}) if path else {})


def _overlaid(below: Tuning, entry: Entry) -> Tuning:
    changed = {key: below.configs.get(key, {}) | fields for key, fields in entry.get("configs", {}).items()}
    slower = below.torch_ahead.union(entry.get("torch_ahead", ())).difference(entry.get("kernels_ahead", ()))
    return Tuning(below.configs | changed, slower)


def config(key: str, x: Tensor) -> Config:
    """The config that `key`, such as "hybrid_pool_forward/channels_last/16", has on x's device."""
    tuned = tuning(hardware.architecture(x.device)).configs
    return defaults()[key] | tuned[key] if key in tuned else defaults()[key]


def map_key(kernel: str, x: Tensor) -> str:
    return f"{kernel}/{'channels_last' if is_channels_last(x) else 'contiguous'}/{8 * x.element_size()}"


def size_class(op: str, x: Tensor) -> str:
    """Calls that one measurement stands for: the same op, layout or head width, and size within a factor of two."""
    kind = f"{op}/width{x.shape[-1]}/{8 * x.element_size()}" if "attention" in op else map_key(op, x)
    return f"{kind}/2^{x.numel().bit_length()}"


def sizes_with_torch_ahead(device: torch.device) -> frozenset[str]:
    return tuning(hardware.architecture(device)).torch_ahead


def torch_is_ahead(op: str, x: Tensor) -> bool:
    slower = sizes_with_torch_ahead(x.device)
    return bool(slower and size_class(op, x) in slower)
