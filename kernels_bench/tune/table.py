"""Edits an architecture's tuning: in the file that `FUSEDOPS_TUNING` names, or else in the one that ships."""

from collections.abc import Mapping
from pathlib import Path

from fusedops.runtime import configs
from kernels_bench.timing.errors import Refusal
from kernels_bench.timing.results import write_json


def path_for(architecture: str) -> Path:
    return configs.overlay_path() or configs.shipped_path(architecture)


def update(
    architecture: str,
    tuned: Mapping[str, configs.Config] | None = None,
    torch_ahead: Mapping[str, bool] | None = None,
) -> None:
    """Change only the named entries and size classes. The file keeps what differs from the layers below it."""
    path, tuned, torch_ahead = path_for(architecture), tuned or {}, torch_ahead or {}
    if configs.overlay_path() is None:
        shipped = configs.shipped(architecture)
        entry = {"configs": shipped.configs, "torch_ahead": shipped.torch_ahead}
        write_json(path, _changed(entry, configs.Tuning({}, frozenset()), tuned, torch_ahead))
    else:
        try:
            table = configs.read_overlay(path) if path.exists() else {}
        except ValueError as error:
            raise Refusal(str(error)) from error
        entry = _changed(table.get(architecture, {}), configs.shipped(architecture), tuned, torch_ahead)
        write_json(path, table | {architecture: entry})
    configs.tuning.cache_clear()


def _changed(
    entry: configs.Entry, below: configs.Tuning, tuned: Mapping[str, configs.Config], torch_ahead: Mapping[str, bool]
) -> configs.Entry:
    merged = entry.get("configs", {}) | dict(tuned)
    same = [key for key, config in tuned.items() if config == configs.defaults()[key] | below.configs.get(key, {})]
    verdicts = dict.fromkeys(entry.get("torch_ahead", ()), True) | dict.fromkeys(entry.get("kernels_ahead", ()), False)
    verdicts |= torch_ahead
    overturned = sorted(size for size, ahead in verdicts.items() if not ahead and size in below.torch_ahead)
    return {
        "configs": {key: merged[key] for key in sorted(merged) if key not in same},
        "torch_ahead": sorted(size for size, ahead in verdicts.items() if ahead),
        **({"kernels_ahead": overturned} if overturned else {}),
    }
