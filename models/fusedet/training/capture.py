"""Replaying the step as a graph, once it has been seen to do what the eager step does."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fusedet.batch import Batch
from fusedet.nets.fusions import is_built_in
from fusedet.training import graphs
from fusedet.training.step import Runner, Step, eagerly

MOST_CAPTURES = 6
# Atomic sums make even two eager steps differ. A replay may be this many times as far off, or within the floor.
NOISE_FACTOR, FLOOR = 4.0, 0.02

Outcome = dict[str, Tensor]


class CapturedStep:
    """`step`, replayed where that is possible and right. Otherwise it runs eagerly, and `tell` hears why."""

    def __init__(self, step: Step, tell: Callable[[str], None], capture: bool = True) -> None:
        self.step, self.tell = step, tell
        self.make_graphs = graphs.graphs_for(step.state.device) if capture else None
        self.graphs: graphs.Graphs | None = None
        self._shape: tuple[int, ...] = ()
        self._slots = self._captures = 0
        # One comparison can't show that a user's Python, such as a counter or a coin, never takes another path.
        name, fusions = step.model.config.fusion, step.model.fusions.values()
        if self.make_graphs and not (is_built_in(name) or all(getattr(each, "capturable", False) for each in fusions)):
            self._give_up(f"the fusion {name} does not set `capturable = True`")

    def __call__(self, batches: Sequence[Batch], seed: int) -> Tensor:
        if self.make_graphs:
            # Slots only grow, so one set of graphs is enough. Heads that run eagerly take any number.
            slots = max(self._slots, batches[0].mask.shape[1]) if self.step.model.one_stage else 0
            batches = [batch.with_slots(slots) for batch in batches]
            if (batches[0].pixels.shape, slots) != (self._shape, self._slots):
                self._shape, self._slots = batches[0].pixels.shape, slots
                self._capture(batches, seed)
        torch.manual_seed(seed)
        return self.step(batches, self.graphs or eagerly)

    def _give_up(self, reason: str) -> None:
        self.make_graphs = self.graphs = None
        self.tell(f"the step runs eagerly, not as a CUDA graph: {reason}")

    def _capture(self, batches: Sequence[Batch], seed: int) -> None:
        self.graphs, self._captures = None, self._captures + 1
        if self._captures > MOST_CAPTURES:
            self._give_up("the batches keep changing their shape")
            return
        gc.collect()  # earlier graphs must not be freed in the middle of a capture
        try:
            reason = self._try_graphs(batches, seed)
        except RuntimeError as error:  # if the step itself is at fault, the eager one will say so
            reason = f"capture failed ({str(error).strip().splitlines()[0]})"
        if reason:
            self._give_up(reason)
        elif self._captures == 1:
            self.tell("the step is replayed as a CUDA graph, which matched an eager step")

    def _try_graphs(self, batches: Sequence[Batch], seed: int) -> str | None:
        assert self.make_graphs is not None
        candidate, step = self.make_graphs(), self.step
        before = {kind: [x.detach().clone() for x in tensors] for kind, tensors in step.state.tensors().items()}

        def outcome(run: Runner, inputs: Sequence[Batch] = batches, seed: int = seed) -> Outcome:
            with _leaving_no_trace(step, before):
                torch.manual_seed(seed)
                results = {"loss": step(inputs, run, alone=True), "gradient norm": step.grad_norm.clone()}
                for kind, tensors in step.state.tensors().items():
                    results[kind] = _as_vector(tensors) - _as_vector(before[kind])
                return results

        expected = outcome(eagerly)
        noise = _distances(outcome(eagerly), expected)
        outcome(candidate.rehearse)
        # Captured on other pixels, boxes and random numbers, so that any that the graph has kept will show.
        outcome(candidate, [_unlike(batch) for batch in batches], seed + 1)
        for kind, distance in _distances(outcome(candidate), expected).items():
            if not distance <= max(FLOOR, NOISE_FACTOR * noise[kind]):
                return f"a replay's {kind} differed from an eager step's by {distance:.1e}"
        self.graphs = candidate
        return None


@contextmanager
def _leaving_no_trace(step: Step, before: dict[str, list[Tensor]]) -> Iterator[None]:
    """The loss scale is 1 meanwhile: a step that overflows would change nothing, and so show nothing."""
    step.state.loss_scale.fill_(1.0)
    try:
        yield
    finally:
        step.forget()
        with torch.no_grad():
            for kind, tensors in step.state.tensors().items():
                for tensor, old in zip(tensors, before[kind]):
                    tensor.copy_(old)


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


def _unlike(batch: Batch) -> Batch:
    return batch._replace(pixels=-batch.pixels, boxes=batch.boxes / 2, labels=torch.zeros_like(batch.labels))


def _distances(found: Outcome, expected: Outcome) -> dict[str, float]:
    return {kind: float((found[kind] - x).norm() / x.norm().clamp(min=1e-30)) for kind, x in expected.items()}
