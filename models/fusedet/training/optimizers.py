"""The optimisers of a recipe. Their state is flat and their rates are tensors, so an update is a few fixed calls."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from fusedet.nets.backbones.timm_stream import TimmStream
from fusedet.nets.detector import Detector
from fusedet.training.flat import flat_zeros, views_of
from fusedet.training.newton_schulz import Stacks
from fusedet.training.recipes import Recipe

ADAM_BETA2, ADAM_EPS = 0.99, 1e-8


class Optimizer:
    """One rule for weights that share a rate and a weight decay."""

    slots: ClassVar[tuple[str, ...]] = ("momentum_buffer",)

    def __init__(self, weights: dict[str, Tensor], grad: Tensor, lr: float, decay: float, momentum: float) -> None:
        """`grad` holds the weights' gradients, in their order."""
        self.names, self.weights = list(weights), list(weights.values())
        self.grad, self.grads = grad, views_of(grad, self.weights)
        self.lr, self.decay, self.momentum = lr, decay, momentum
        self.state = {slot: torch.zeros_like(grad) for slot in self.slots}

    def step(self, factor: Tensor, taken: Tensor) -> None:
        """Move by `factor` of the peak rate, using up `grad`. If `taken` is 0 rather than 1, nothing changes."""
        rate = factor * taken * self.lr
        self.find_direction(rate, taken)
        self.grad.mul_(rate)
        torch._foreach_sub_(self.weights, self.grads)

    def find_direction(self, rate: Tensor, taken: Tensor) -> None:
        """Update the state, decay the weights, and leave in `grad` the move for a rate of 1."""
        raise NotImplementedError

    def shrink(self, rate: Tensor) -> None:
        if self.decay:
            torch._foreach_mul_(self.weights, 1 - rate * self.decay)

    def state_by_weight(self) -> dict[str, Tensor]:
        """Views of the state, under the names that checkpoints give them."""
        return {
            f"{name}.{slot}": view
            for slot, flat in self.state.items()
            for name, view in zip(self.names, views_of(flat, self.weights) if flat.ndim else itertools.repeat(flat))
        }


class SGD(Optimizer):
    def find_direction(self, rate: Tensor, taken: Tensor) -> None:
        if self.decay:
            torch._foreach_add_(self.grads, self.weights, alpha=self.decay)
        velocity = self.state["momentum_buffer"]
        self.grad.copy_(velocity.lerp_(self.grad.add_(velocity, alpha=self.momentum), taken))


class AdamW(Optimizer):
    slots = ("exp_avg", "exp_avg_sq")

    def __init__(self, weights: dict[str, Tensor], grad: Tensor, lr: float, decay: float, momentum: float) -> None:
        super().__init__(weights, grad, lr, decay, momentum)
        self.state["step"] = grad.new_zeros(())

    def find_direction(self, rate: Tensor, taken: Tensor) -> None:
        steps = self.state["step"].add_(taken).clamp(min=1)
        mean_share, square_share = (
            -torch.expm1(steps * math.log(beta or math.ulp(0))) for beta in (self.momentum, ADAM_BETA2)
        )
        mean = self.state["exp_avg"].lerp_(self.grad, taken * (1 - self.momentum))
        square = self.state["exp_avg_sq"].lerp_(self.grad.square_(), taken * (1 - ADAM_BETA2))
        torch.div(mean, (square / square_share).sqrt_().add_(ADAM_EPS).mul_(mean_share), out=self.grad)
        self.shrink(rate)


class Muon(Optimizer):
    """Momentum whose update for each weight matrix is made near-orthogonal (Keller Jordan et al., 2024).

    `torch.optim.Muon` takes no convolutions, and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(
        self, weights: dict[str, Tensor], grad: Tensor, lr: float, decay: float, momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, grad, lr, decay, momentum)
        shapes = [(len(list(run)), *shape) for shape, run in itertools.groupby(map(_matrix_shape, self.weights))]
        batches = [part.view(shape) for part, shape in zip(grad.split([math.prod(shape) for shape in shapes]), shapes)]
        self.stacks = Stacks(batches, dtype)
        self.tall = [batch for batch in batches if batch.shape[1] > batch.shape[2]]

    def find_direction(self, rate: Tensor, taken: Tensor) -> None:
        velocity = self.state["momentum_buffer"].lerp_(self.grad, taken * (1 - self.momentum))
        self.grad.lerp_(velocity, self.momentum)
        self.stacks.orthogonalise()
        if self.tall:
            torch._foreach_mul_(self.tall, [(batch.shape[1] / batch.shape[2]) ** 0.5 for batch in self.tall])
        self.shrink(rate)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return weight.shape[:1].numel(), weight.shape[1:].numel()


def build_optimizers(
    model: Detector, recipe: Recipe, pretrained: bool, dtype: torch.dtype
) -> tuple[list[Optimizer], Tensor]:
    """The optimisers, and the one buffer that holds all their gradients. Biases and norms have no weight decay."""
    timm_weights = {p for stream in model.modules() if isinstance(stream, TimmStream) for p in stream.parameters()}
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups: dict[tuple[str, float, float], dict[str, Tensor]] = defaultdict(dict)
    for name, weight in sorted(trained, key=lambda named: _matrix_shape(named[1])):
        kind, lr = recipe.optimizer, recipe.peak_lr
        is_matrix = weight.ndim in (2, 4) and min(weight.shape[:2]) >= 8
        if kind == "muon" and (not is_matrix or name.startswith(model.output_layers)):
            kind, lr = "adamw", lr * recipe.adam_lr_ratio
        if pretrained and weight in timm_weights:
            lr *= recipe.pretrained_lr_ratio
        groups[kind, lr, recipe.weight_decay if weight.ndim > 1 else 0.0][name] = weight

    rules: dict[str, Callable[..., Optimizer]] = {"sgd": SGD, "adamw": AdamW, "muon": partial(Muon, dtype=dtype)}
    grad = flat_zeros([weight for _, weight in trained])
    parts = grad.split([sum(weight.numel() for weight in weights.values()) for weights in groups.values()])
    return [
        rules[kind](weights, part, lr, decay, recipe.momentum)
        for ((kind, lr, decay), weights), part in zip(groups.items(), parts)
    ], grad
