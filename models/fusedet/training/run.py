"""A whole run: data in, a folder of weights, checkpoint and log out."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

import fusedops
from fusedet.data import PairedDataset, save_data_record
from fusedet.evaluation import Scorer
from fusedet.nets.weights import read_weights
from fusedet.stopwatch import phase
from fusedet.training import setup
from fusedet.training.batches import Batches, Order
from fusedet.training.epochs import train_epochs
from fusedet.training.folder import RunFolder
from fusedet.training.processes import join_processes
from fusedet.training.reports import plain_console
from fusedet.training.settings import split_options
from fusedet.training.splits import splits_of
from fusedet.training.state import Row


def train(data: str | Path | Dataset[Any], out: str | Path, model: str | None = None, **options: Any) -> Row:
    """Train a detector into the folder `out`, as `fusedet train` does, and return the last row of its log.

    `data` is a path, or a `Dataset` whose items are those of `open_dataset`, with another as `val`.
    `options` are the fields of `Settings`, `Recipe` and `Augmentation`, and the options of `create_model`.
    """
    settings, options = split_options(options)
    classes = options.pop("classes", None)
    setup.check_request(model, options, settings, Path(out))
    tensors, earlier = read_weights(settings.weights) if settings.weights else ({}, {})
    with ExitStack() as stack:
        processes = stack.enter_context(join_processes(settings.device))
        if settings.backend:
            stack.enter_context(fusedops.use_backend(settings.backend))
        console = plain_console(quiet=settings.quiet or not processes.is_main)
        frames, val = splits_of(data, classes, setup.data_options_of(options, earlier, settings), settings)
        begun = processes.on_main(RunFolder(Path(out), {}).plan_begun_with) if settings.resume else {}
        config = setup.choose_config(model, options, frames, settings, earlier, begun)
        recipe = settings.recipe_for(config.name, processes.count, config.boxes, begun)

        folder = RunFolder(Path(out), setup.plan_of(config, recipe, settings, frames))
        check = partial(folder.check, settings.resume, settings.overwrite)
        if result := processes.on_main(check):
            console.print(f"{out} has finished already")
            return result
        snapshot = processes.on_main(folder.read_checkpoint) if settings.resume else None
        detector = setup.initial_model(config, settings, resuming=bool(snapshot))
        if settings.weights and not snapshot:
            setup.start_from(detector, settings.weights, tensors, earlier["classes"], console)
        tensors.clear()  # they would stay in memory for the whole run
        state = setup.initial_state(detector, recipe, settings, processes.device)
        setup.check_backend(processes.device, state.amp)

        def claim_folder() -> None:
            stack.enter_context(folder.locked())
            check()  # again: another run may have ended while this one waited
            if snapshot is None:
                folder.begin_afresh()
                if isinstance(frames, PairedDataset) and isinstance(val, PairedDataset | None):
                    save_data_record(folder.path, frames, frames.subset([]) if val is None else val)

        processes.on_main(claim_folder)
        console.print(f"{setup.describe(state.model)}; {len(frames)} training frames, on {processes.device}")
        if snapshot:
            state.restore(snapshot)
            console.print(f"resuming after step {state.step}")
            snapshot[0].clear()
        order = Order(len(frames), recipe, settings.seed, processes, state.step)
        batches = Batches(frames, order, state.model, state.amp or torch.float32, settings.workers)
        scorer = Scorer(val, processes.device, workers=settings.workers) if settings.evaluate else None
        train_epochs(state, batches, scorer, folder, settings, console)
        with phase("saving"):
            processes.on_main(partial(folder.finish, state))
        console.print(f"saved {out}")
        return state.history[-1]
