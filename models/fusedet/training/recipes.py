"""How to train: each paper's schedule, and our default for each detector."""

from dataclasses import dataclass, replace
from functools import partial
from math import cos, inf, pi
from typing import Any

from fusedet.nets.zoo import family_of
from fusedet.training.augment.draw import Augmentation

OPTIMIZERS, DECAYS = ("muon", "adamw", "sgd"), ("cosine", "linear", "constant")
TURNED_SHARE = 0.25  # of the frames, in the default recipe for oriented boxes
# A resumed run keeps these as it began with them.
LATER_DEFAULTS = (
    *("hide_sensor", "rgb_shift", "rotate", "scale", "aim"),
    *("lr", "lr_batch", "momentum", "adam_lr_ratio", "pretrained_lr_ratio"),
)


@dataclass(frozen=True)
class Recipe:
    optimizer: str  # "muon" takes the weight matrices, and leaves the rest to AdamW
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
    decay: str = "cosine"
    ema: float = 0.0  # the decay of the weights' moving average; 0 keeps the weights themselves
    clip_norm: float | None = None
    rois: int = 512  # proposals an image gives Faster R-CNN's box head
    freeze: tuple[str, ...] = ()  # the names of the model's parts that stay as they are
    patience: int | None = None  # stop after this many epochs with no better val mAP

    def __post_init__(self) -> None:
        for name, valid in (("optimizer", OPTIMIZERS), ("decay", DECAYS)):
            if getattr(self, name) not in valid:
                raise ValueError(f"unknown {name} {getattr(self, name)!r}; choose from {', '.join(valid)}")
        for name, value in vars(self).items():
            if not isinstance(value, int | float):
                continue
            if name in ("lr", "epochs", "batch", "accumulate", "max_steps", "rois", "patience") and not 0 < value < inf:
                raise ValueError(f"{name} must be above 0, got {value}")
            if name in ("momentum", "ema") and not 0 <= value < 1:
                raise ValueError(f"{name} must be 0 or more and below 1, got {value}")
            if not 0 <= value < inf:
                raise ValueError(f"{name} must be 0 or more, got {value}")

    @property
    def images_per_step(self) -> int:
        return self.batch * self.accumulate

    @property
    def peak_lr(self) -> float:
        return self.lr * self.images_per_step / self.lr_batch if self.lr_batch else self.lr

    def lr_factor(self, step: int, total_steps: int) -> float:
        """The share of the peak rate for a step counted from 0: a linear warm-up times the decay."""
        done = step / total_steps
        decay = {"cosine": (1 + cos(pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.decay]
        return min(1.0, (step + 1) / max(self.warmup_steps, 1)) * decay


_MOSAIC = Augmentation(mosaic=1.0, scale=(0.6, 1.6), colour=0.4, flip=0.5)
_FAULTY_MOSAIC = replace(_MOSAIC, hide_sensor=0.3, rgb_shift=0.025)
_default = partial(Recipe, "muon", weight_decay=0.1, warmup_steps=50, decay="linear", ema=0.9995, clip_norm=10.0)
_DEFAULTS = {
    "cmee": _default(
        lr=0.02,
        momentum=0.8,
        adam_lr_ratio=0.1,
        pretrained_lr_ratio=0.1,
        epochs=60,
        batch=8,
        augmentation=replace(_FAULTY_MOSAIC, scale=(0.75, 1.5), aim=0.9),
    ),
    "trimodal": _default(
        lr=0.005, adam_lr_ratio=0.1, pretrained_lr_ratio=0.2, epochs=15, batch=4, rois=128, augmentation=_FAULTY_MOSAIC
    ),
}
# AdamW moves a layer's outputs in proportion to its width, so a narrow head needs a higher rate.
_NARROW_ADAM_LR_RATIOS = {"cmee-n": 0.5, "cmee-s": 0.25}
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


def get_recipe(name: str, model: str, boxes: str = "horizontal") -> Recipe:
    family = family_of(model)
    recipes = {"default": _DEFAULTS[family], "paper": _PAPERS[family]}
    recipes |= {f"{paper}-paper": recipe for paper, recipe in _PAPERS.items()}
    if name not in recipes:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join(recipes)}, or give a .yaml file")
    recipe = recipes[name]
    if name == "default":
        recipe = replace(recipe, adam_lr_ratio=_NARROW_ADAM_LR_RATIOS.get(model, recipe.adam_lr_ratio))
    if name == "default" and boxes == "oriented":
        return replace(recipe, augmentation=replace(recipe.augmentation, rotate=TURNED_SHARE))
    return recipe
