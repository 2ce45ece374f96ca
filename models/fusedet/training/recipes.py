"""How to train: each paper's schedule, and our default for each detector."""

from dataclasses import dataclass, replace
from math import cos, pi
from typing import Any

from fusedet.nets.zoo import family_of
from fusedet.training.augment.draw import Augmentation


@dataclass(frozen=True)
class Recipe:
    optimizer: str  # "sgd", or "muon" for weight matrices with AdamW for the rest
    lr: float
    weight_decay: float
    epochs: int
    batch: int  # images in one forward pass, over all processes together
    warmup_steps: int
    augmentation: Augmentation
    momentum: float = 0.9
    accumulate: int = 1  # batches in one optimiser step
    max_steps: int | None = None
    lr_batch: int | None = None  # `lr` is for this many images a step, and scales with their number
    adam_lr_ratio: float = 0.2  # AdamW's rate as a share of Muon's
    pretrained_lr_ratio: float = 1.0  # a pretrained backbone's rate as a share of the rest's
    decay: str = "cosine"  # or "linear"
    ema: float = 0.0  # the decay of the weights' moving average; 0 keeps the weights themselves
    clip_norm: float | None = None
    rois: int = 512  # proposals an image gives Faster R-CNN's box head

    def __post_init__(self) -> None:
        for name in ("lr", "epochs", "batch", "accumulate", "max_steps"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise ValueError(f"{name} must be above 0, got {value}")

    @property
    def images_per_step(self) -> int:
        return self.batch * self.accumulate

    @property
    def peak_lr(self) -> float:
        return self.lr * self.images_per_step / self.lr_batch if self.lr_batch else self.lr

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rate for a step counted from 0: a linear warm-up times the decay."""
        done = step / total_steps
        decay = 1 - done if self.decay == "linear" else (1 + cos(pi * done)) / 2
        return min(1.0, (step + 1) / self.warmup_steps) * decay


_MOSAIC = Augmentation(mosaic=1.0, scale=(0.6, 1.6), colour=0.4, flip=0.5)
_CMEE_DEFAULT = Recipe(
    "muon",
    lr=0.01,
    weight_decay=0.1,
    epochs=60,
    batch=8,
    warmup_steps=50,
    augmentation=_MOSAIC,
    pretrained_lr_ratio=0.2,
    decay="linear",
    ema=0.9995,
    clip_norm=10.0,
)
_DEFAULTS = {
    "cmee": _CMEE_DEFAULT,
    "trimodal": replace(_CMEE_DEFAULT, lr=0.005, adam_lr_ratio=0.1, epochs=15, batch=4, rois=128),
}
_PAPERS = {
    # The paper gives SGD, its rate, the epochs and the batch. The rest is customary for its kind of detector.
    "cmee": Recipe(
        "sgd", lr=0.01, weight_decay=5e-4, epochs=300, batch=49, warmup_steps=500, augmentation=_MOSAIC, ema=0.9999
    ),
    "trimodal": Recipe(
        "sgd",
        lr=0.02,
        lr_batch=16,
        weight_decay=1e-4,
        epochs=15,
        batch=16,
        warmup_steps=500,
        augmentation=Augmentation(),
    ),
}


def model_options_of(name: str, model: str) -> dict[str, Any]:
    """The part of a recipe that the model carries, since it holds for the model's own loss and for prediction."""
    follows_paper = family_of(model) == "cmee" and name in ("paper", "cmee-paper")
    return {"printed_eq20": True, "letterbox": True} if follows_paper else {}


def get_recipe(name: str, model: str, **changes: Any) -> Recipe:
    """The named recipe for a model, with those `changes` that are not None."""
    family = family_of(model)
    recipes = {"default": _DEFAULTS[family], "paper": _PAPERS[family]}
    recipes |= {f"{paper}-paper": recipe for paper, recipe in _PAPERS.items()}
    if name not in recipes:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(recipes)}")
    return replace(recipes[name], **{key: value for key, value in changes.items() if value is not None})
