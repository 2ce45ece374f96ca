"""The training loop."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor

from fusedet.devices import upload
from fusedet.stopwatch import Stopwatch, phase
from fusedet.training.batches import Batches
from fusedet.training.capture import CapturedStep
from fusedet.training.state import Row, TrainState

READ_SECONDS = 1.0  # reading the losses waits for the device, so it is done about this often
CHECKPOINT_SECONDS = 600.0


def fit(
    state: TrainState, step: CapturedStep, batches: Batches, on_read: Callable[[int, float], None]
) -> Generator[None, None, None]:
    """Train from `state.step` to the end, and pause whenever the state is to be saved: it is finite then.

    That is after each epoch, whose row is then the last of `state.history`, and within a long one by the clock.
    """
    order, processes = batches.order, batches.order.processes
    processes.share([*state.model.parameters(), *state.average.parameters()])
    unread: list[Tensor] = []
    steps_per_read, since_save, since_read = 1, Stopwatch(), time.perf_counter()
    for step_batches in batches:
        with phase("stepping"):
            lr_factor = state.recipe.lr_factor(state.step, order.total_steps)
            step.step.schedule(lr_factor)
            # Seeding every step spares a checkpoint the generators' states.
            unread.append(
                step(step_batches, Random(f"{order.seed} step {state.step} {processes.rank}").getrandbits(62))
            )
            state.step += 1
            if len(unread) < steps_per_read and not order.ends_epoch(state.step):
                continue
            # The clocks ride with the losses, so that all processes decide alike.
            clocks = [(time.perf_counter() - since_read) / len(unread), since_save.read()["total"]]
            values = torch.cat([*unread, upload(np.array(clocks, np.float32), state.device)])
            *losses, pace, unsaved = processes.average(values).tolist()
            mean_loss = _add_losses(state, step.step.loss_names, losses)
            steps_per_read = max(1, min(int(READ_SECONDS / pace), 2 * steps_per_read))
            unread.clear()
        on_read(state.step, mean_loss)

        if order.ends_epoch(state.step) or unsaved >= CHECKPOINT_SECONDS:
            with phase("saving"):
                processes.share([*state.model.buffers(), *state.average.buffers()])  # the first's are the ones saved
                if not state.is_finite():
                    raise FloatingPointError(f"the weights are not finite after step {state.step}")
            spent = since_save.read()
            _add(state.epoch, {"seconds": spent["total"], "waiting": spent["waiting"]})
            if order.ends_epoch(state.step):
                _close_epoch(state, lr_factor)
            yield
            since_save = Stopwatch()
        since_read = time.perf_counter()


def _add(sums: Row, more: Row) -> None:
    sums.update({name: sums.get(name, 0) + value for name, value in more.items()})


def _add_losses(state: TrainState, names: Sequence[str], values: Sequence[float]) -> float:
    """Add the terms of the latest steps to the epoch's, and return their mean loss."""
    steps = [values[start : start + len(names)] for start in range(0, len(values), len(names))]
    for number, terms in enumerate(steps, start=state.step - len(steps) + 1):
        if not math.isfinite(sum(terms)):
            raise FloatingPointError(f"the loss is {sum(terms)} at step {number}")
        _add(state.epoch, {"steps": 1, "loss": sum(terms), **dict(zip(names, terms))})
    return sum(values) / len(steps)


def _close_epoch(state: TrainState, lr_factor: float) -> None:
    sums, state.epoch = state.epoch, {}
    steps, seconds, waiting = (sums.pop(name) for name in ("steps", "seconds", "waiting"))
    row = {"epoch": len(state.history) + 1, "step": state.step, "lr": state.recipe.peak_lr * lr_factor}
    row |= {name: total / steps for name, total in sums.items()}
    speed = steps * state.recipe.images_per_step / seconds
    state.history.append(
        row | {"seconds": round(seconds, 2), "waiting": round(waiting, 2), "images_per_second": round(speed, 2)}
    )
