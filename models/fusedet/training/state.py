"""All that changes as a run goes on: the weights, their moving average, the optimisers and the log."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fusedet.nets.detector import Detector
from fusedet.training.optimizers import build_optimizers
from fusedet.training.recipes import Recipe

Snapshot = tuple[dict[str, Tensor], dict[str, Any]]


class TrainState:
    def __init__(self, model: Detector, recipe: Recipe, amp: torch.dtype | None, pretrained: bool = False) -> None:
        self.model, self.recipe, self.amp = model.train(), recipe, amp
        self.device = model.mean.device
        self.average = deepcopy(model).eval().requires_grad_(False)  # what is evaluated and shipped
        self.optimizers = build_optimizers(model, recipe, pretrained, amp if amp == torch.bfloat16 else torch.float32)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=amp == torch.float16)
        self.step = 0
        self.history: list[dict[str, float]] = []

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.amp, enabled=self.amp is not None)

    def update(self, lr_factor: float) -> None:
        """Take one optimiser step on the gradients gathered so far."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
        overflowed = False
        if self.recipe.clip_norm:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_norm)
            # Clipping spreads a float16 overflow to gradients that the scaler has already passed.
            overflowed = self.scaler.is_enabled() and not norm.isfinite()
        if not overflowed:
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        self.step += 1
        self._update_average()

    def _update_average(self) -> None:
        # Early on, the average spans about the last tenth of the steps taken.
        blend = get_ema_multi_avg_fn(min(self.recipe.ema, self.step / (self.step + 9)))
        averages, weights = (
            [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
            for model in (self.average, self.model)
        )
        blend(averages, weights, self.step)

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all())

    def snapshot(self) -> Snapshot:
        """Named tensors, and a JSON header."""
        tensors = self.model.state_dict(prefix="model.") | self.average.state_dict(prefix="average.")
        for name, weight in self.model.named_parameters():
            for optimizer in self.optimizers:
                tensors |= {f"optimizer.{name}.{slot}": v for slot, v in optimizer.state.get(weight, {}).items()}
        return tensors, {"step": self.step, "history": self.history, "scaler": self.scaler.state_dict()}

    def restore(self, snapshot: Snapshot) -> None:
        tensors, header = snapshot
        self.model.load_state_dict(_under("model.", tensors))
        self.average.load_state_dict(_under("average.", tensors))
        weights = dict(self.model.named_parameters())
        owners = {weight: each for each in self.optimizers for group in each.param_groups for weight in group["params"]}
        for key, value in _under("optimizer.", tensors).items():
            name, _, slot = key.rpartition(".")
            weight = weights[name]
            # Files hold contiguous tensors. In a layout other than its weight's, a state would round differently.
            owners[weight].state[weight][slot] = value if slot == "step" else torch.empty_like(weight).copy_(value)
        if header["scaler"]:
            self.scaler.load_state_dict(header["scaler"])
        self.step, self.history = header["step"], header["history"]


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
