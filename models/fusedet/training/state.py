"""All that changes as a run goes on: the weights, their moving average, the optimisers and the log."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fusedet.nets.detector import Detector
from fusedet.training.freezing import freeze
from fusedet.training.optimizers import build_optimizers
from fusedet.training.recipes import Recipe

Snapshot = tuple[dict[str, Tensor], dict[str, Any]]
Row = dict[str, float]
FIRST_LOSS_SCALE = 2.0**16


class TrainState:
    """Its tensors only ever change in place, since a captured step holds their addresses."""

    def __init__(self, model: Detector, recipe: Recipe, amp: torch.dtype | None, pretrained: bool = False) -> None:
        self.model, self.recipe, self.amp = model.train(), recipe, amp
        freeze(model, recipe.freeze)
        self.device = model.mean.device
        self.average = deepcopy(model).eval().requires_grad_(False)  # what is evaluated and shipped
        products = amp if amp == torch.bfloat16 else torch.float32
        self.optimizers, self.grad = build_optimizers(model, recipe, pretrained, products)
        self.scales_loss = amp == torch.float16
        self.loss_scale = self.grad.new_full((), FIRST_LOSS_SCALE if self.scales_loss else 1.0)
        self.steps_since_overflow = self.grad.new_zeros((), dtype=torch.int32)
        self.step = 0
        self.history: list[Row] = []
        self.epoch: Row = {}
        """Sums over the steps of the epoch under way."""

    def tensors(self) -> dict[str, list[Tensor]]:
        """All that a step changes, by kind."""
        return {
            "weights": [*self.model.parameters()],
            "statistics": [*self.model.buffers()],
            "moving average": [*self.average.parameters(), *self.average.buffers()],
            "optimiser state": [flat for optimizer in self.optimizers for flat in optimizer.state.values()],
            "loss scale": [self.loss_scale, self.steps_since_overflow],
        }

    def is_finite(self) -> bool:
        stored = [*self.model.state_dict().values(), *self.tensors()["optimiser state"]]
        sums = torch._foreach_norm([tensor.float() for tensor in stored if tensor.is_floating_point()], 1)
        return bool(torch.stack(sums).isfinite().all())

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {key: view for optimizer in self.optimizers for key, view in optimizer.state_by_weight().items()}

    def snapshot(self) -> Snapshot:
        """Named tensors, and a JSON header."""
        tensors = self.model.state_dict(prefix="model.") | self.average.state_dict(prefix="average.")
        # Copies, since a file can't hold views of one buffer.
        tensors |= {f"optimizer.{key}": view.to("cpu", copy=True) for key, view in self._optimizer_state().items()}
        scaler = {}
        if self.scales_loss:
            scaler = {"scale": self.loss_scale.item(), "_growth_tracker": self.steps_since_overflow.item()}
        return tensors, {"step": self.step, "history": self.history, "epoch": self.epoch, "scaler": scaler}

    def restore(self, snapshot: Snapshot) -> None:
        tensors, header = snapshot
        self.model.load_state_dict(_under("model.", tensors))
        self.average.load_state_dict(_under("average.", tensors))
        views = self._optimizer_state()
        for key, value in _under("optimizer.", tensors).items():
            views[key].copy_(value)
        if self.scales_loss and header["scaler"]:
            self.loss_scale.fill_(header["scaler"]["scale"])
            self.steps_since_overflow.fill_(header["scaler"]["_growth_tracker"])
        self.step, self.history, self.epoch = header["step"], header["history"], header.get("epoch", {})


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
