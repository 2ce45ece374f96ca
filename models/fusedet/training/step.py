"""The one training step: forward, loss, backward, clipping, the optimisers and the moving average.

It is made of parts that have fixed shapes, read nothing back and take their rates from tensors. A `Runner` calls such
a part, or replays it as a graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedet.batch import Batch
from fusedet.training.processes import Processes
from fusedet.training.state import TrainState

Runner = Callable[..., Any]
"""`run(part, *tensors)` gives what `part(*tensors)` does. The result may be overwritten by the next run."""
STEPS_TO_DOUBLE_SCALE = 2000


def eagerly(part: Callable[..., Any], *tensors: Tensor) -> Any:
    return part(*tensors)


class Step:
    def __init__(self, state: TrainState, processes: Processes) -> None:
        self.state, self.model, self.processes = state, state.model, processes
        self.loss_names: list[str] = []
        self.lr_factor, self.blend = state.grad.new_zeros(()), state.grad.new_zeros(())
        self.witness: Tensor | None = None
        """If set, each update first copies the gradient here, so that a replay's can be checked."""
        self._grads = [pair for each in state.optimizers for pair in zip(each.weights, each.grads)]
        self._averages, self._weights = (
            [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
            for model in (state.average, state.model)
        )
        self._features: list[Tensor] = []

    def schedule(self, lr_factor: float) -> None:
        """Set the numbers of the step after `state.step`."""
        taken = self.state.step + 1
        self.lr_factor.fill_(lr_factor)
        # Early on, the average spans about the last tenth of the steps taken.
        self.blend.fill_(1 - min(self.state.recipe.ema, taken / (taken + 9)))

    def __call__(self, batches: Sequence[Batch], run: Runner = eagerly, alone: bool = False) -> Tensor:
        """Take the step, and return this process's loss terms. `alone` leaves out the other processes' gradients."""
        if self.model.one_stage and len(batches) == self.processes.count == 1:
            return run(self._whole, *batches[0].tensors).clone()
        losses = torch.stack([self.add_gradients(batch, run) for batch in batches]).sum(0)
        if not alone:
            self.processes.average(self.state.grad)
        run(self.update)
        return losses

    def add_gradients(self, batch: Batch, run: Runner = eagerly) -> Tensor:
        if self.model.one_stage:
            return run(self._forward_and_backward, *batch.tensors).clone()
        # Proposals vary with the boxes, so the heads run eagerly between the network's two passes.
        features = [x.detach().requires_grad_() for x in run(self._forward, batch.pixels)]
        losses = self._backward_from_losses(features, batch)
        run(self._backward, *(torch.zeros_like(x) if x.grad is None else x.grad for x in features))
        return losses

    def _whole(self, *batch: Tensor) -> Tensor:
        losses = self._forward_and_backward(*batch)
        self.update()
        return losses

    def _forward_and_backward(self, pixels: Tensor, boxes: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        with self._autocast():
            features = self.model.features(pixels)
        return self._backward_from_losses(features, Batch(pixels, boxes, labels, mask, sizes=()))

    def _forward(self, pixels: Tensor) -> list[Tensor]:
        with self._autocast():
            self._features = self.model.features(pixels)
        return [x.detach() for x in self._features]

    def _backward(self, *grads: Tensor) -> None:
        features, self._features = self._features, []
        if pairs := [(x, grad) for x, grad in zip(features, grads) if x.requires_grad]:  # none, if all is frozen
            torch.autograd.backward([x for x, _ in pairs], [grad for _, grad in pairs])
        self._collect_gradients()

    def _backward_from_losses(self, features: list[Tensor], batch: Batch) -> Tensor:
        with self._autocast():
            terms = self.model.losses(features, batch)
        self.loss_names = list(terms)
        losses = torch.stack([term.float() for term in terms.values()]) / self.state.recipe.accumulate
        (losses.sum() * self.state.loss_scale).backward()
        self._collect_gradients()
        return losses.detach()

    def _autocast(self) -> torch.autocast:
        # A graph can't hold autocast's cached weights.
        amp = self.state.amp
        return torch.autocast(self.state.device.type, amp, enabled=amp is not None, cache_enabled=False)

    def _collect_gradients(self) -> None:
        found = [(weight, total, weight.grad) for weight, total in self._grads if weight.grad is not None]
        if not found:
            return
        weights, totals, grads = zip(*found)
        torch._foreach_add_(totals, grads)
        for weight in weights:
            weight.grad = None

    def forget(self) -> None:
        """Drop what a step that failed half way has left."""
        self._features = []
        self.model.zero_grad()
        self.state.grad.zero_()

    @torch.no_grad()
    def update(self) -> None:
        """Use up the gradients gathered so far."""
        state, taken = self.state, torch.ones_like(self.lr_factor)
        if self.witness is not None:
            self.witness.copy_(state.grad)
        if state.scales_loss:
            state.grad.div_(state.loss_scale)
        # Weight by weight, since one long float32 sum loses precision on a CPU.
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([grad for _, grad in self._grads])))
        if state.recipe.clip_norm:
            state.grad.mul_((state.recipe.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if state.scales_loss:  # a step whose float16 gradients overflowed is skipped, and the scale is halved
            taken = norm.isfinite().float()
            state.grad.masked_fill_(taken == 0, 0.0)
            torch._amp_update_scale_(
                state.loss_scale, state.steps_since_overflow, 1 - taken, 2.0, 0.5, STEPS_TO_DOUBLE_SCALE
            )
        for optimizer in state.optimizers:
            optimizer.step(self.lr_factor, taken)
        state.grad.zero_()
        self._update_average()

    def _update_average(self) -> None:
        if not self.state.recipe.ema:
            torch._foreach_copy_(self._averages, self._weights)
            return
        moves = torch._foreach_sub(self._weights, self._averages)
        torch._foreach_mul_(moves, self.blend)
        torch._foreach_add_(self._averages, moves)
