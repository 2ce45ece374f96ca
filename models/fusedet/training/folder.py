"""A run's folder. Every file in it is replaced atomically, so a run can be killed at any moment."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fusedet.data.record import RECORD_NAME
from fusedet.evaluation.plots import SCORE_NAMES
from fusedet.files import write_atomically
from fusedet.nets.config import ModelConfig
from fusedet.nets.weights import (
    FORMAT_VERSION,
    READABLE_VERSIONS,
    WEIGHTS_NAME,
    read_tensors,
    save_model,
    write_tensors,
)
from fusedet.nets.zoo import upgrade_options
from fusedet.training.augment.draw import Augmentation
from fusedet.training.recipes import Recipe
from fusedet.training.reports import curves_png, log_csv
from fusedet.training.state import Snapshot, TrainState

PLAN_NAME, CHECKPOINT_NAME, LOG_NAME, CURVES_NAME = "run.json", "checkpoint.safetensors", "log.csv", "curves.png"
BEST_NAME, TENSORBOARD_NAME = "best.safetensors", "tensorboard"
OUTPUT_NAMES = (WEIGHTS_NAME, BEST_NAME, CHECKPOINT_NAME, LOG_NAME, CURVES_NAME, RECORD_NAME)
STATE_NAMES = {WEIGHTS_NAME, CHECKPOINT_NAME}
EXPORT_NAME = "model.onnx"
LOCK_WAIT_SECONDS = 15  # the loader workers of a killed run hold its lock for a few seconds more
CURVES_SECONDS = 60  # drawing them takes as long as many steps on a GPU
UNSTORED_ONCE = ("bgr", "thermal_range", "palette")  # options that some runs had, but left out of their plans


def _flat(plan: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in plan.items() if name != "augmentation"} | plan.get("augmentation", {})


def _completed(plan: dict[str, Any]) -> dict[str, Any]:
    """Flat, with the options that its release lacked. Their fields' defaults are how that release behaved."""
    known = (each for kind in (ModelConfig, Recipe, Augmentation) for each in fields(kind))
    defaults = {each.name: each.default for each in known if each.default is not MISSING}
    return json.loads(json.dumps({name: defaults[name] for name in defaults if name not in UNSTORED_ONCE})) | _flat(
        plan
    )


class RunFolder:
    """`plan` is all that decides the weights; a run resumes only with the plan that it began with."""

    def __init__(self, path: Path, plan: dict[str, Any]) -> None:
        self.path = path
        self.plan = json.loads(json.dumps(plan))
        self._curves_drawn = time.monotonic()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / ".lock", timeout=LOCK_WAIT_SECONDS):
                yield
        except Timeout:
            raise OSError(f"another run is training in {self.path}; choose another --out") from None

    def check(self, resume: bool, overwrite: bool) -> dict[str, float] | None:
        """Refuse what would lose earlier work. If the run to resume has finished, return its last log row."""
        found = [name for name in (*OUTPUT_NAMES, PLAN_NAME) if (self.path / name).exists()]
        if overwrite or not found:
            return None
        if PLAN_NAME not in found:
            raise FileExistsError(f"{self.path} holds a {found[0]} of no run; give --overwrite or another --out")
        if STATE_NAMES.isdisjoint(found) and self._stored_plan()["result"] is None:
            return None  # it was stopped before it had anything to lose
        if not resume:
            raise FileExistsError(f"{self.path} holds a run already; give --resume, --overwrite or another --out")
        stored, plan = self._stored_plan(), _flat(self.plan)
        changes = [
            f"{key} was {value}, is now {plan.get(key)}"
            for key, value in _completed(stored["plan"]).items()
            if plan.get(key) != value
        ]
        if changes:
            raise ValueError(
                f"cannot resume {self.path} with other settings: {'; '.join(changes)}. "
                "To train on from its weights, give it as --weights, with another --out"
            )
        if stored["result"] is None and not (self.path / CHECKPOINT_NAME).exists():
            raise FileNotFoundError(f"{self.path} has weights but no {CHECKPOINT_NAME} to resume from")
        return stored["result"]

    def _stored_plan(self) -> dict[str, Any]:
        path = self.path / PLAN_NAME
        try:
            stored = json.loads(path.read_bytes())
            version, _, _ = stored["format_version"], stored["plan"].keys(), stored["result"]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged ({error!r})") from error
        if version not in READABLE_VERSIONS:
            raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}")
        if version == 1:
            stored["plan"] = upgrade_options(stored["plan"])
            if self.plan.get("thermal_range") == [0, 255] and stored["plan"].get("thermal_range"):
                stored["plan"]["thermal_range"] = [0, 255]  # what any range meant for 8-bit files
        return stored

    def plan_begun_with(self) -> dict[str, Any]:
        """The options of the run here, if it has weights to carry on from. Some defaults change between releases."""
        has_begun = (self.path / PLAN_NAME).exists() and any((self.path / name).exists() for name in STATE_NAMES)
        return _completed(self._stored_plan()["plan"]) if has_begun else {}

    def read_checkpoint(self) -> Snapshot | None:
        path = self.path / CHECKPOINT_NAME
        return read_tensors(path, "checkpoint") if path.exists() else None

    def _forget_derived_files(self) -> None:
        """What `export` and `eval` put here by default describes the weights that are being replaced."""
        for path in self.path.iterdir():
            if re.fullmatch(r"model(-\d+)?\.onnx", path.name):
                path.unlink()
            elif path.name.startswith("eval-") and path.is_dir():
                for name in SCORE_NAMES:
                    (path / name).unlink(missing_ok=True)
                with suppress(OSError):  # it holds files of the user's
                    path.rmdir()

    def begin_afresh(self) -> None:
        if (self.path / WEIGHTS_NAME).exists():
            self._forget_derived_files()
        for name in (*OUTPUT_NAMES, PLAN_NAME):
            (self.path / name).unlink(missing_ok=True)
        for events in (self.path / TENSORBOARD_NAME).glob("events.out.tfevents.*"):
            events.unlink()
        self._write_plan(result=None)

    def save(self, state: TrainState) -> None:
        """The checkpoint goes first: the other files can all be made from it."""
        write_tensors(self.path / CHECKPOINT_NAME, "checkpoint", *state.snapshot())
        save_model(state.average, self.path / WEIGHTS_NAME)
        if state.history:
            write_atomically(self.path / LOG_NAME, log_csv(state.history))

    def save_best(self, state: TrainState) -> None:
        save_model(state.average, self.path / BEST_NAME)

    def save_scores(self, state: TrainState, last: bool = False) -> None:
        """The next checkpoint will hold them. A run that resumes before that scores its last epoch again."""
        write_atomically(self.path / LOG_NAME, log_csv(state.history))
        if last or time.monotonic() - self._curves_drawn >= CURVES_SECONDS:
            write_atomically(self.path / CURVES_NAME, curves_png(state.history))
            self._curves_drawn = time.monotonic()

    def finish(self, state: TrainState) -> None:
        save_model(state.average, self.path / WEIGHTS_NAME)
        self.save_scores(state, last=True)
        self._write_plan(result=state.history[-1])

    def _write_plan(self, result: dict[str, float] | None) -> None:
        stored = {"format_version": FORMAT_VERSION, "plan": self.plan, "result": result}
        write_atomically(self.path / PLAN_NAME, json.dumps(stored, indent=1, allow_nan=False).encode())
