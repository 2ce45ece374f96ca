"""What a run is asked to do."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fusedet.nets.config import choose
from fusedet.training.recipes import Recipe, get_recipe

AMP_DTYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}
BACKENDS = ("auto", "triton", "torch")


@dataclass(frozen=True)
class Settings:
    """The keyword options of `train` that are not the model's. None takes the recipe's or the device's default."""

    recipe: str = "default"
    epochs: int | None = None
    batch: int | None = None
    accumulate: int | None = None
    lr: float | None = None
    max_steps: int | None = None
    vertical_flips: bool = False
    seed: int = 0
    weights: str | Path | None = None  # a run folder or weights file to start from
    pretrained: bool = False
    data_options: dict[str, Any] = field(default_factory=dict)
    evaluate: bool = True
    eval_every: int | None = None
    device: str | None = None
    backend: str | None = None
    amp: str = "auto"
    compile: bool = False
    capture: bool = True
    workers: int | None = None
    resume: bool = False
    overwrite: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        choose("amp mode", [self.amp], ["auto", *AMP_DTYPES])
        choose("backend", [self.backend or "auto"], BACKENDS)
        for name, least in (("eval_every", 1), ("workers", 0), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and value < least:
                raise ValueError(f"{name} must be {least} or more, got {value}")
        for first, second in (("resume", "overwrite"), ("weights", "pretrained")):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"give --{first} or --{second}, not both")

    def recipe_for(self, model: str, processes: int = 1) -> Recipe:
        changes = {name: getattr(self, name) for name in ("epochs", "batch", "accumulate", "lr", "max_steps")}
        if self.lr is not None:
            changes["lr_batch"] = 0  # a rate that is asked for is not scaled
        recipe = get_recipe(self.recipe, model, **changes)
        if self.recipe == "default" and self.batch is None:  # or BatchNorm would see an image or two
            recipe = replace(recipe, batch=recipe.batch * processes)
        if recipe.batch < processes:
            raise ValueError(f"a batch of {recipe.batch} cannot be shared among {processes} processes")
        if self.vertical_flips:
            recipe = replace(recipe, augmentation=replace(recipe.augmentation, vertical_flip=0.5))
        return recipe

    def amp_dtype(self, device: torch.device) -> torch.dtype | None:
        if self.amp != "auto":
            return AMP_DTYPES[self.amp]
        if device.type != "cuda":
            return None
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
