"""A whole run: data in, a folder of weights, checkpoint and log out."""

import math
import time
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import fusedops
from fusedet.console import Console
from fusedet.data import PairedDataset, open_splits, save_data_record
from fusedet.evaluation import evaluate
from fusedet.training import setup
from fusedet.training.batches import TrainingSamples
from fusedet.training.folder import RunFolder
from fusedet.training.loop import fit
from fusedet.training.processes import Processes, join_processes
from fusedet.training.reports import Row, epoch_line, plain_console, progress_bar
from fusedet.training.settings import Settings
from fusedet.training.state import TrainState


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
        frames, val = open_splits(data, **settings.data_options)
        config = setup.choose_config(model, options, frames, settings.weights)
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
        samples = TrainingSamples(frames, state.model, recipe, settings.seed)
        _train_epochs(state, samples, val, folder, settings, processes, console)
        processes.on_main(partial(folder.finish, state))
        console.print(f"saved {out}")
        return state.history[-1]


def _train_epochs(
    state: TrainState,
    samples: TrainingSamples,
    val: PairedDataset,
    folder: RunFolder,
    settings: Settings,
    processes: Processes,
    console: Console,
) -> None:
    epochs = math.ceil(samples.total_steps / samples.steps_per_epoch)
    report_every = settings.eval_every or math.ceil(epochs / 10)
    workers = settings.workers_for(processes.device)
    started = time.monotonic()
    with progress_bar(console, state.step, samples.total_steps) as on_step:
        for losses in fit(state, samples, processes, workers, on_step):
            epoch = len(state.history) + 1
            report = epoch % report_every == 0 or epoch == epochs
            lr = max(group["lr"] for group in state.optimizers[0].param_groups)
            row = {"epoch": epoch, "step": state.step, "lr": lr, **losses}
            if report and settings.evaluate:
                scores = evaluate(state.average, val, workers=workers)
                row |= {"mAP50": scores.map50, "mAP75": scores.map75, "mAP": scores.map}
            state.history.append(row | {"seconds": round(time.monotonic() - started, 1)})
            started = time.monotonic()
            processes.on_main(partial(folder.save, state, plot=report and epoch < epochs))
            console.print(epoch_line(state.history[-1], epochs))
