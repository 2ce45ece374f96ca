"""Replaying the step as a graph, once it has been seen to do what the eager step does."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedet.batch import Batch
from fusedet.nets.fusions import BUILT_IN
from fusedet.training import graphs
from fusedet.training.rehearsal import Rehearsal
from fusedet.training.step import Step, eagerly

MOST_CAPTURES = 6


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
        if self.make_graphs and not (name in BUILT_IN or all(getattr(each, "capturable", False) for each in fusions)):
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
        where = f" in process {self.step.processes.rank}" if self.step.processes.count > 1 else ""
        self.tell(f"the step runs eagerly{where}, not as a CUDA graph: {reason}")

    def _capture(self, batches: Sequence[Batch], seed: int) -> None:
        assert self.make_graphs is not None
        self.graphs, self._captures = None, self._captures + 1
        if self._captures > MOST_CAPTURES:
            self._give_up("the batches keep changing their shape")
            return
        gc.collect()  # earlier graphs must not be freed in the middle of a capture
        try:
            fault = Rehearsal(self.step, batches, seed).fault_of(candidate := self.make_graphs())
        except RuntimeError as error:  # if the step itself is at fault, the eager one will say so
            self._give_up(f"capture failed ({str(error).strip().splitlines()[0]})")
            return
        if fault:
            self._give_up(f"a replay differed from an eager step in {fault}")
            return
        self.graphs = candidate
        if self._captures == 1 and self.step.processes.is_main:
            self.tell("the step is replayed as a CUDA graph, which matched an eager step")
