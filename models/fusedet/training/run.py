"""A whole run: data in, a folder of weights, checkpoint and log out."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fusedops
from fusedet.console import Console
from fusedet.data import open_splits, save_data_record
from fusedet.evaluation import Scorer, require_boxes
from fusedet.stopwatch import phase
from fusedet.training import setup
from fusedet.training.batches import Batches, Order
from fusedet.training.capture import CapturedStep
from fusedet.training.folder import RunFolder
from fusedet.training.loop import fit
from fusedet.training.processes import join_processes
from fusedet.training.reports import Reporter, plain_console
from fusedet.training.settings import Settings
from fusedet.training.state import Row, TrainState
from fusedet.training.step import Step


def train(data: str | Path, out: str | Path, model: str | None = None, **options: Any) -> Row:
    """Train a detector into the folder `out`, as `fusedet train` does, and return the last row of its log.

    `options` are the fields of `Settings` and the options of `create_model`.
    """
    settings = Settings(**{field.name: options.pop(field.name) for field in fields(Settings) if field.name in options})
    setup.check_request(model, options, settings, Path(out))
    with ExitStack() as stack:
        processes = stack.enter_context(join_processes(settings.device))
        if settings.backend:
            stack.enter_context(fusedops.use_backend(settings.backend))
        console = plain_console(quiet=settings.quiet or not processes.is_main)
        frames, val = open_splits(data, **setup.data_options_of(options, settings))
        if settings.evaluate:
            require_boxes(val, "; give --no-eval to train without it")
        begun = processes.on_main(RunFolder(Path(out), {}).defaults_begun_with) if settings.resume else {}
        config = setup.choose_config(model, options, frames, settings, begun)
        recipe = settings.recipe_for(config.name, processes.count)

        folder = RunFolder(Path(out), setup.plan_of(config, recipe, settings, frames))
        check = partial(folder.check, settings.resume, settings.overwrite)
        if result := processes.on_main(check):
            console.print(f"{out} has finished already")
            return result
        snapshot = processes.on_main(folder.read_checkpoint) if settings.resume else None
        state = setup.initial_state(config, recipe, settings, processes.device, console, resuming=bool(snapshot))
        setup.check_backend(processes.device, state.amp)

        def claim_folder() -> None:
            stack.enter_context(folder.locked())
            check()  # again: another run may have ended while this one waited
            if snapshot is None:
                folder.begin_afresh()
                save_data_record(folder.path, frames, val)

        processes.on_main(claim_folder)
        console.print(f"{setup.describe(state.model)}; {len(frames)} training frames, on {processes.device}")
        if snapshot:
            state.restore(snapshot)
            console.print(f"resuming after step {state.step}")
            snapshot[0].clear()  # the copies would stay in memory for the whole run
        order = Order(len(frames), recipe, settings.seed, processes, state.step)
        batches = Batches(frames, order, state.model, state.amp or torch.float32, settings.workers)
        scorer = Scorer(val, processes.device, workers=settings.workers) if settings.evaluate else None
        _train_epochs(state, batches, scorer, folder, settings, console)
        with phase("saving"):
            processes.on_main(partial(folder.finish, state))
        console.print(f"saved {out}")
        return state.history[-1]


def _train_epochs(
    state: TrainState, batches: Batches, scorer: Scorer | None, folder: RunFolder, settings: Settings, console: Console
) -> None:
    order, processes = batches.order, batches.order.processes
    epochs = math.ceil(order.total_steps / order.steps_per_epoch)
    report_every = settings.eval_every or math.ceil(epochs / 10)

    def save(write: Callable[[TrainState], None]) -> None:
        with phase("saving"):
            processes.on_main(partial(write, state))

    def score_if_due() -> None:
        """After the epoch is saved, so that a failure here loses nothing."""
        row = state.history[-1]
        if (row["epoch"] % report_every == 0 or row["epoch"] == epochs) and "mAP" not in row:
            if scorer:
                with phase("scoring"):
                    scores = scorer(state.average)
                row |= {"mAP50": scores.map50, "mAP75": scores.map75, "mAP": scores.map}
            if row["epoch"] < epochs:  # the last is written when the run finishes
                save(folder.save_scores)

    if state.history and not state.epoch:
        score_if_due()
    step = CapturedStep(Step(state, processes), plain_console(settings.quiet).print, settings.capture)
    with Reporter(console, state.step, order.total_steps, state.recipe.images_per_step).showing() as reporter:
        for _ in fit(state, step, batches, reporter.on_read):
            save(folder.save)
            if order.ends_epoch(state.step):
                score_if_due()
                reporter.on_epoch(state.history[-1], epochs)
