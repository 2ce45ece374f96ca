"""What a run is asked to do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from fusedet.data.options import DataOptions
from fusedet.nets.config import OPTIONS, choose
from fusedet.training.recipe_options import RECIPE_OPTIONS, parsed, read_recipe, refuse_unknown, with_options
from fusedet.training.recipes import LATER_DEFAULTS, Recipe, get_recipe

AMP_DTYPES = {"off": None, "bf16": torch.bfloat16, "fp16": torch.float16}
BACKENDS = ("auto", "triton", "torch")


@dataclass(frozen=True)
class Settings:
    """The keyword options of `train` that are not the model's. None takes the device's default."""

    recipe: str = "default"
    changes: dict[str, Any] = field(default_factory=dict)  # to the recipe; `train` takes each as a keyword
    seed: int = 0
    weights: str | Path | None = None  # a run folder or weights file to start from
    pretrained: bool = False
    data_options: dict[str, Any] = field(default_factory=dict)
    val: Any = None  # the Dataset to validate on, if the data is one
    evaluate: bool = True
    eval_every: int | None = None
    tensorboard: bool = False
    callback: Callable[[dict[str, float]], object] | None = None  # gets each epoch's row of the log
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
        if self.callback is not None and not callable(self.callback):
            raise ValueError(f"callback must be a function of an epoch's row, got {type(self.callback).__name__}")
        if self.changes.get("patience") and not self.evaluate:
            raise ValueError("patience watches the val score, so it can't go with --no-eval")

    def recipe_for(
        self, model: str, processes: int = 1, boxes: str = "horizontal", begun: Mapping[str, Any] | None = None
    ) -> Recipe:
        """`begun` is the plan of the run to resume."""
        recipe = get_recipe(self.recipe, model, boxes)
        defaults = {name: begun[name] for name in LATER_DEFAULTS} if begun else {}
        if self.recipe == "default":  # or BatchNorm would see an image or two
            defaults["batch"] = recipe.batch * processes
        recipe = with_options(recipe, defaults | self.changes)
        if recipe.batch < processes:
            raise ValueError(f"a batch of {recipe.batch} cannot be shared among {processes} processes")
        if self.changes.get("mosaic") and recipe.augmentation.scale is None:
            raise ValueError("a mosaic is made of crops, so it needs a scale too, such as 1,1 for no zoom")
        return recipe

    def amp_dtype(self, device: torch.device) -> torch.dtype | None:
        if self.amp != "auto":
            return AMP_DTYPES[self.amp]
        if device.type != "cuda":
            return None
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def split_options(options: Mapping[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The keywords of `train` as its settings and the model's options. A keyword wins over a recipe's file."""
    own = [each.name for each in fields(Settings) if each.name != "changes"]
    known = [*own, "vertical_flips", *RECIPE_OPTIONS, *OPTIONS]
    for each in fields(DataOptions):
        if each.name in options and each.name not in known:
            raise ValueError(f'{each.name} is an option of the data; give it as data_options={{"{each.name}": ...}}')
    refuse_unknown(options, known)
    refuse_unknown(options.get("data_options", ()), [each.name for each in fields(DataOptions)])

    def among(names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name in names}

    recipe, changes = read_recipe(options.get("recipe", "default"))
    changes |= {"vertical_flip": 0.5} if options.get("vertical_flips") else {}
    settings = among(own)
    settings.update(recipe=recipe, changes=changes | parsed(among(RECIPE_OPTIONS)))
    return Settings(**settings), among(OPTIONS)
