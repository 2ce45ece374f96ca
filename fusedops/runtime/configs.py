"""The launch configs: fixed defaults, overridden per architecture by the table that `kernels_bench tune` writes."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime import hardware
from fusedops.runtime.layout import is_channels_last

Config = dict[str, int]

DEFAULTS_PATH = Path(__file__).with_name("default_configs.json")


def table_path() -> Path:
    return Path(os.environ.get("FUSEDOPS_TUNING") or Path(__file__).with_name("tuned_configs.json"))


@functools.cache
def defaults() -> dict[str, Config]:
    return json.loads(DEFAULTS_PATH.read_text())


@functools.cache
def table() -> dict[str, dict[str, Any]]:
    """{architecture: {"configs": {key: config}, "torch_ahead": [size class, ...]}}"""
    return json.loads(table_path().read_text())


def config(key: str, x: Tensor) -> Config:
    """The config that `key`, such as "hybrid_pool_forward/channels_last/16", has on x's device."""
    tuned = table().get(hardware.architecture(x.device), {}).get("configs", {})
    return defaults()[key] | tuned[key] if key in tuned else defaults()[key]


def map_key(kernel: str, x: Tensor) -> str:
    return f"{kernel}/{'channels_last' if is_channels_last(x) else 'contiguous'}/{8 * x.element_size()}"


def size_class(op: str, x: Tensor) -> str:
    """Calls that one measurement stands for: the same op, layout or head width, and size within a factor of two."""
    kind = f"{op}/width{x.shape[-1]}/{8 * x.element_size()}" if "attention" in op else map_key(op, x)
    return f"{kind}/2^{x.numel().bit_length()}"


def sizes_with_torch_ahead(device: torch.device) -> list[str]:
    return table().get(hardware.architecture(device), {}).get("torch_ahead", [])


def torch_is_ahead(op: str, x: Tensor) -> bool:
    slower = sizes_with_torch_ahead(x.device)
    return bool(slower and size_class(op, x) in slower)
