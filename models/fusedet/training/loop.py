"""The training loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from random import Random

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedet.training.batches import Batch, TrainingSamples, step_batches
from fusedet.training.processes import Processes
from fusedet.training.state import TrainState

Losses = dict[str, float]


def fit(
    state: TrainState,
    samples: TrainingSamples,
    processes: Processes,
    workers: int,
    on_step: Callable[[int, Losses], None],
) -> Iterator[Losses]:
    """Train from `state.step` to the end. After each epoch, yield its mean losses, for the caller to save."""
    network = processes.parallel(state.model)
    epoch: list[Losses] = []
    for batches in step_batches(samples, state.step, processes, workers):
        # Seeding every step spares a checkpoint the generators' states.
        torch.manual_seed(Random(f"{samples.seed} step {state.step} {processes.rank}").getrandbits(63))
        losses = gather_gradients(state, network, batches, processes)
        if not math.isfinite(losses["loss"]):
            raise FloatingPointError(f"the loss is {losses['loss']} at step {state.step + 1}")
        state.update(state.recipe.lr_factor(state.step, samples.total_steps))
        on_step(state.step, losses)
        epoch.append(losses)

        if state.step % samples.steps_per_epoch == 0 or state.step == samples.total_steps:
            processes.share_buffers(state.model)
            processes.share_buffers(state.average)
            if not state.is_finite():
                raise FloatingPointError(f"the weights are not finite after step {state.step}")
            yield {name: sum(step[name] for step in epoch) / len(epoch) for name in losses}
            epoch = []


def gather_gradients(state: TrainState, network: nn.Module, batches: list[Batch], processes: Processes) -> Losses:
    """Run one step's batches forward and backward, and return the losses' means over batches and processes."""
    means = torch.zeros((), device=state.device)
    for index, (images, targets) in enumerate(batches, start=1):
        more_to_come = index < len(batches)
        with network.no_sync() if isinstance(network, DistributedDataParallel) and more_to_come else nullcontext():
            with state.autocast():
                terms = network(images, targets)
            values = torch.stack([term.float() for term in terms.values()]) / len(batches)
            state.scaler.scale(values.sum()).backward()
        means = means + values.detach()
    losses = dict(zip(terms, processes.mean(means).tolist()))
    return {"loss": sum(losses.values())} | losses
