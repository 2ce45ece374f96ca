"""What happens between epochs: saving, scoring, keeping the best, logging and stopping early."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial

from fusedet.console import Console
from fusedet.evaluation import Scorer
from fusedet.stopwatch import phase
from fusedet.training.batches import Batches
from fusedet.training.capture import CapturedStep
from fusedet.training.folder import TENSORBOARD_NAME, RunFolder
from fusedet.training.loggers import Logger, tensorboard_logger
from fusedet.training.loop import fit
from fusedet.training.reports import Reporter, plain_console
from fusedet.training.settings import Settings
from fusedet.training.state import Row, TrainState
from fusedet.training.step import Step


def best_row(history: Sequence[Row]) -> Row | None:
    """The first epoch with the highest mAP."""
    return max((row for row in history if "mAP" in row), key=lambda row: row["mAP"], default=None)


def is_out_of_patience(history: Sequence[Row], patience: int | None) -> bool:
    best = best_row(history)
    return bool(patience and best and "mAP" in history[-1] and history[-1]["epoch"] - best["epoch"] >= patience)


def train_epochs(
    state: TrainState, batches: Batches, scorer: Scorer | None, folder: RunFolder, settings: Settings, console: Console
) -> None:
    order, processes, patience = batches.order, batches.order.processes, state.recipe.patience
    epochs = math.ceil(order.total_steps / order.steps_per_epoch)
    report_every = settings.eval_every or (1 if patience else math.ceil(epochs / 10))
    loggers: list[Logger] = [settings.callback] if settings.callback and processes.is_main else []

    def save(write: Callable[[TrainState], None]) -> None:
        with phase("saving"):
            processes.on_main(partial(write, state))

    def close_epoch() -> None:
        """After the epoch is saved, so that a failure here loses nothing: a resumed run does it again."""
        row = state.history[-1]
        if row["epoch"] % report_every == 0 or row["epoch"] == epochs:
            if scorer:
                with phase("scoring"):
                    scores = scorer(state.average)
                row |= {"mAP50": scores.map50, "mAP75": scores.map75, "mAP": scores.map}
                if row is best_row(state.history):
                    save(folder.save_best)
            if row["epoch"] < epochs:  # the last is written when the run finishes
                save(folder.save_scores)
        for log in loggers:
            log(dict(row))

    with ExitStack() as stack:
        is_open = bool(state.history and not state.epoch)
        if settings.tensorboard and processes.is_main:
            closed = state.history[:-1] if is_open else state.history
            loggers.insert(0, stack.enter_context(tensorboard_logger(folder.path / TENSORBOARD_NAME, closed)))
        if is_open:
            close_epoch()
        if not is_out_of_patience(state.history, patience):
            step = CapturedStep(Step(state, processes), plain_console(settings.quiet).print, settings.capture)
            reporter = Reporter(console, state.step, order.total_steps, state.recipe.images_per_step)
            stack.enter_context(reporter.showing())
            for _ in stack.enter_context(closing(fit(state, step, batches, reporter.on_read))):
                save(folder.save)
                if order.ends_epoch(state.step):
                    close_epoch()
                    reporter.on_epoch(state.history[-1], epochs)
                    if is_out_of_patience(state.history, patience):
                        break
    if state.step < order.total_steps:
        console.print(f"stopping early: the mAP has not risen in {patience} epochs")
    if best := best_row(state.history):
        console.print(f"the best mAP was {best['mAP']:.3f}, after epoch {best['epoch']}")
