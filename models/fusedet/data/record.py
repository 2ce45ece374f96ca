"""What a run keeps of its data, so that evaluation and prediction read files as training did."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusedet.data.dataset import PairedDataset
from fusedet.data.files import read_text
from fusedet.files import write_atomically

RECORD_NAME = "data.json"
_FORMAT_VERSION = 1


def save_data_record(run: Path, train: PairedDataset, val: PairedDataset) -> None:
    """Write `data.json` into a run's folder: the data options and the stems of both splits. Training calls this."""
    record = {
        "format_version": _FORMAT_VERSION,
        "path": str(train.path.resolve()),
        "layout": train.layout,
        "classes": train.classes,
        "options": asdict(train.options),
        "held_out": val.held_out,
        "train": train.stems,
        "val": val.stems,
    }
    write_atomically(run / RECORD_NAME, json.dumps(record, indent=1).encode())


def load_data_record(run: Path) -> dict[str, Any]:
    """The record in a run's folder or beside a weights file; empty if there is none."""
    path = (run if run.is_dir() else run.parent) / RECORD_NAME
    if not path.is_file():
        return {}
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: malformed JSON: {error}") from None
    if not isinstance(record, dict) or "held_out" not in record:
        return {}  # some other program's data.json
    if record.get("format_version") != _FORMAT_VERSION:
        raise ValueError(f"{path}: format version {record.get('format_version')} needs another version of fusedet")
    return record
