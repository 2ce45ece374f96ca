"""The optimisers of a recipe."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from fusedet.nets.backbones.timm_stream import TimmStream
from fusedet.nets.detector import Detector
from fusedet.training.recipes import Recipe


class Muon(Optimizer):
    """Momentum whose update for each weight matrix is made near-orthogonal (Keller Jordan et al., 2024).

    `torch.optim.Muon` takes no convolutions, and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # matrices of one shape share their products
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                directions = torch.stack([self._look_ahead(weight, group["momentum"]) for weight in weights])
                updates = orthogonalise(directions.flatten(2).to(self.dtype))
                rate = group["lr"] * max(1.0, updates.shape[1] / updates.shape[2]) ** 0.5
                for weight, update in zip(weights, updates):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape_as(weight), alpha=rate)

    def _look_ahead(self, weight: Any, momentum: float) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum_buffer"].lerp_(weight.grad, 1 - momentum), momentum)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push each matrix's singular values towards 1 with five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def build_optimizers(model: Detector, recipe: Recipe, pretrained: bool, dtype: torch.dtype) -> list[Optimizer]:
    """Each group's `peak_lr` is what the schedule scales. Biases and norms have no weight decay."""
    timm_weights = {p for stream in model.modules() if isinstance(stream, TimmStream) for p in stream.parameters()}
    members = defaultdict(list)
    for name, weight in model.named_parameters():
        kind, lr = recipe.optimizer, recipe.peak_lr
        is_hidden_matrix = (
            weight.ndim in (2, 4) and min(weight.shape[:2]) >= 8 and not name.startswith(model.output_layers)
        )
        if kind == "muon" and not is_hidden_matrix:
            kind, lr = "adamw", lr * recipe.adam_lr_ratio
        if pretrained and weight in timm_weights:
            lr *= recipe.pretrained_lr_ratio
        members[kind, lr, recipe.weight_decay if weight.ndim > 1 else 0.0].append(weight)

    groups = defaultdict(list)
    for (kind, lr, decay), weights in members.items():
        groups[kind].append({"params": weights, "lr": lr, "peak_lr": lr, "weight_decay": decay})
    if recipe.optimizer == "sgd":
        return [SGD(groups["sgd"], momentum=recipe.momentum)]
    fused = next(model.parameters()).is_cpu or None  # a CPU's default makes a pass over memory for each operation
    adamw = AdamW(groups["adamw"], betas=(recipe.momentum, 0.99), fused=fused)
    return [Muon(groups["muon"], recipe.momentum, dtype), adamw]
