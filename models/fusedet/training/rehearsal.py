"""Holding a step's graphs to the eager step, from the same state and leaving no trace in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fusedet.batch import Batch
from fusedet.training.graphs import Graphs
from fusedet.training.step import Runner, Step, eagerly

# Atomic sums can flip one rounding, and backward spreads that. Scaling the loss flips them all, which shows how far.
OTHER_LOSS_SCALES = (0.83, 1.37)
NOISE_FACTOR, FLOOR = 6.0, 0.05

State = dict[str, list[Tensor]]


class Outcome(NamedTuple):
    losses: Tensor
    grad: Tensor
    state: State


class Rehearsal:
    def __init__(self, step: Step, batches: Sequence[Batch], seed: int) -> None:
        self.step, self.batches, self.seed = step, batches, seed
        self.before = self._copy_of_state()
        if step.witness is None:
            step.witness = torch.empty_like(step.state.grad)
        self.witness = step.witness

    def fault_of(self, graphs: Graphs) -> str | None:
        """Capture the step in `graphs`, and say how a replay differs from the eager step, if it does."""
        expected = self._outcome(eagerly)
        others = (self._outcome(eagerly, loss_scale=scale).grad for scale in OTHER_LOSS_SCALES)
        noise = torch.stack([self._norms(grad - expected.grad) for grad in others]).amax(0)
        self._outcome(graphs.rehearse)
        # Captured on other pixels, boxes and random numbers, so that any that a graph has kept will show.
        self._outcome(graphs, [_unlike(batch) for batch in self.batches], self.seed + 1)
        found = self._outcome(graphs)

        if not (found.losses - expected.losses).norm() <= FLOOR * expected.losses.norm():
            return "the loss"
        # Weight by weight, or a small one's would go unseen. Some are nothing but noise, as of a bias before a norm.
        sizes = self._norms(expected.grad)
        allowed = NOISE_FACTOR * noise + FLOOR * (sizes + FLOOR * sizes.median())
        for name, close in zip(self._names(), (self._norms(found.grad - expected.grad) <= allowed).tolist()):
            if not close:
                return f"the gradient of {name}"
        # The update is repeated on the replay's own gradient, since Muon and Adam magnify its noise.
        wanted = self._updated(found) | {"statistics": expected.state["statistics"]}
        for kind, tensors in wanted.items():
            old, new, replayed = map(_as_vector, (self.before[kind], tensors, found.state[kind]))
            if not (replayed - new).norm() <= FLOOR * (new - old).norm():
                return f"the {kind}"
        return None

    def _outcome(
        self, run: Runner, batches: Sequence[Batch] | None = None, seed: int | None = None, loss_scale: float = 1.0
    ) -> Outcome:
        with self._leaving_no_trace(loss_scale):
            torch.manual_seed(self.seed if seed is None else seed)
            losses = self.step(batches or self.batches, run, alone=True)
            return Outcome(losses, self.witness / loss_scale, self._copy_of_state())

    def _updated(self, found: Outcome) -> State:
        with self._leaving_no_trace(1.0):
            self._put({"statistics": found.state["statistics"]})
            self.step.state.grad.copy_(found.grad)
            self.step.update()
            return self._copy_of_state()

    @contextmanager
    def _leaving_no_trace(self, loss_scale: float) -> Iterator[None]:
        """The loss scale is near 1 meanwhile: a step that overflows would change nothing, and so show nothing."""
        self.step.state.loss_scale.fill_(loss_scale)
        try:
            yield
        finally:
            self.step.forget()
            self._put(self.before)

    def _copy_of_state(self) -> State:
        return {kind: [x.detach().clone() for x in tensors] for kind, tensors in self.step.state.tensors().items()}

    @torch.no_grad()
    def _put(self, state: State) -> None:
        current = self.step.state.tensors()
        for kind, tensors in state.items():
            for tensor, value in zip(current[kind], tensors):
                tensor.copy_(value)

    def _names(self) -> list[str]:
        return [name for optimizer in self.step.state.optimizers for name in optimizer.names]

    def _norms(self, flat: Tensor) -> Tensor:
        counts = [weight.numel() for optimizer in self.step.state.optimizers for weight in optimizer.weights]
        return torch.stack(torch._foreach_norm(flat.split(counts)))


def _unlike(batch: Batch) -> Batch:
    # With the same strides, or a compiled network would compile again in the middle of the capture.
    return batch._replace(pixels=batch.pixels.clone().neg_(), boxes=batch.boxes / 2, labels=batch.labels.clamp(max=0))


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])
