"""Edits the tuning table, one architecture's entries at a time."""

import json
from collections.abc import Mapping

from fusedops.runtime import configs
from kernels_bench.timing.errors import Refusal
from kernels_bench.timing.results import write_json


def update(
    architecture: str,
    tuned: Mapping[str, configs.Config | None] | None = None,
    torch_ahead: Mapping[str, bool] | None = None,
) -> None:
    """Change only the named entries and size classes. A config of None goes back to the default."""
    path = configs.table_path()
    try:
        table = json.loads(path.read_text()) if path.exists() else {}
    except ValueError as error:
        raise Refusal(f"{path} is not a tuning table: {error}") from error
    if not isinstance(table, dict) or not all(isinstance(entry, dict) for entry in table.values()):
        raise Refusal(f"{path} is not a tuning table: it must map each architecture to its entries")
    entry = table.setdefault(architecture, {})
    merged = {**entry.get("configs", {}), **(tuned or {})}
    verdicts = {**dict.fromkeys(entry.get("torch_ahead", []), True), **(torch_ahead or {})}
    entry["configs"] = {key: merged[key] for key in sorted(merged) if merged[key] is not None}
    entry["torch_ahead"] = sorted(size_class for size_class, ahead in verdicts.items() if ahead)
    write_json(path, table)
    configs.table.cache_clear()
