"""From what was asked for to a model that is ready to train, with every refusal before the first step."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

import fusedops
from fusedet.data import PairedDataset
from fusedet.data.options import CAMERA_OPTIONS, DataOptions
from fusedet.modalities import MODALITIES
from fusedet.nets.config import ModelConfig
from fusedet.nets.detector import Detector
from fusedet.nets.fusions import options_unused_by
from fusedet.nets.zoo import LATER_DEFAULTS, OUR_CMEE, build_model, model_config
from fusedet.training.loggers import require_tensorboard
from fusedet.training.recipes import Recipe, model_options_of
from fusedet.training.settings import Settings
from fusedet.training.splits import Split, fingerprint
from fusedet.training.state import TrainState
from fusedet.training.transfer import transfer
from fusedops.runtime.hardware import why_kernels_cannot_run
from fusedops.selfcheck import require_correct_kernels

DEFAULT_MODEL = "cmee-n"
SHARED_WITH_DATA = (*CAMERA_OPTIONS, "boxes")


def check_request(name: str | None, options: dict[str, Any], settings: Settings, out: Path) -> None:
    """What can be refused without the data, which may take minutes to index."""
    settings.recipe_for(name or DEFAULT_MODEL)
    if not settings.weights:
        modalities = options.get("modalities") or MODALITIES
        model_config(name or DEFAULT_MODEL, **options | {"classes": ("any",), "modalities": modalities})
    elif out.resolve() in (
        (weights := Path(settings.weights).resolve()),
        weights.parent if weights.is_file() else None,
    ):
        raise ValueError(f"the weights to start from lie in {out}, which this run writes to; choose another --out")
    if settings.tensorboard:
        require_tensorboard()


def data_options_of(options: dict[str, Any], earlier: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Files are read as for the earlier weights, unless the run is told otherwise."""
    chosen = earlier | {name: value for name, value in options.items() if value is not None or name != "boxes"}
    return {name: chosen[name] for name in SHARED_WITH_DATA if name in chosen} | settings.data_options


def choose_config(
    name: str | None,
    options: dict[str, Any],
    data: Split,
    settings: Settings,
    earlier: dict[str, Any],
    begun: dict[str, Any],
) -> ModelConfig:
    """An option that is not given comes from the run `begun`, the recipe, earlier weights, the data or the model."""
    weights, earlier = settings.weights, dict(earlier)
    earlier_name = earlier.pop("name", None)
    if weights and name not in (None, earlier_name):
        raise ValueError(f"{weights} holds a {earlier_name}, so it cannot start a {name}")
    given = {key: value for key, value in options.items() if value is not None}
    if "size" in given:
        earlier.pop("short_side", None)
    if earlier and given.get("fusion", earlier["fusion"]) != earlier["fusion"]:
        dropped = (*options_unused_by(given["fusion"]), *OUR_CMEE)
        earlier = {key: value for key, value in earlier.items() if key not in dropped}
    _require_as_opened(given, data, settings)
    given |= {name: getattr(data.options, name) for name in SHARED_WITH_DATA}
    modalities = [each for each in earlier.get("modalities", data.modalities) if each in data.modalities]
    name = name or earlier_name or DEFAULT_MODEL
    values = earlier | {"modalities": modalities} | model_options_of(settings.recipe, name) | given
    values["classes"] = tuple(data.classes)
    config = model_config(name, **values)
    if (begun.get("name"), begun.get("fusion")) == (name, config.fusion):  # or the run's folder says what changed
        config = model_config(name, **values | {key: begun[key] for key in LATER_DEFAULTS if key not in given})
    if missing := [each for each in config.modalities if each not in data.modalities]:
        raise ValueError(f"{data.path} has no {missing[0]} channel; choose from {', '.join(data.modalities)}")
    if isinstance(data, PairedDataset) and data.misplaced:  # it refuses to be read without thermal
        data.planes([frame.misplaced for frame in data.frames].index(True), config.modalities)
    return config


def _require_as_opened(given: dict[str, Any], data: Split, settings: Settings) -> None:
    """A data set that is open already can't follow an option that says how to read it."""
    asked = DataOptions(**{name: given[name] for name in SHARED_WITH_DATA if name in given})
    for name in SHARED_WITH_DATA:
        overruled = name in settings.data_options and name != "boxes"
        if name in given and not overruled and getattr(asked, name) != (opened := getattr(data.options, name)):
            raise ValueError(f"{name} is {given[name]!r}, but the data is opened with {opened!r}")


def plan_of(config: ModelConfig, recipe: Recipe, settings: Settings, data: Split) -> dict[str, Any]:
    """All that a resumed run must share with the run that it resumes."""
    start = {"seed": settings.seed, "pretrained": settings.pretrained, "from_weights": bool(settings.weights)}
    return asdict(config) | asdict(recipe) | start | {"frames_and_boxes": fingerprint(data)}


def initial_model(config: ModelConfig, settings: Settings, resuming: bool) -> Detector:
    torch.manual_seed(settings.seed)
    return build_model(config, pretrained=settings.pretrained and not resuming)


def start_from(
    model: Detector, source: str | Path, tensors: Mapping[str, Tensor], classes: Sequence[str], console: Console
) -> None:
    fresh, total = transfer(model, tensors, classes), len(model.state_dict())
    console.print(f"starting from {source}: {total - len(fresh)} of {total} tensors fit")
    if new := [name for name in model.classes if name.casefold() not in map(str.casefold, classes)]:
        console.print(f"new classes: {', '.join(new)}")


def initial_state(model: Detector, recipe: Recipe, settings: Settings, device: torch.device) -> TrainState:
    model.sample_rois(recipe.rois)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    state = TrainState(model, recipe, settings.amp_dtype(device), settings.pretrained)
    if settings.compile:
        model.compile_features()
    return state


def describe(model: Detector) -> str:
    config, count = model.config, sum(weight.numel() for weight in model.parameters())
    fusion = f"{config.fusion} at stages {', '.join(map(str, config.stages))}" if model.fusions else "no fusion"
    frozen = sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
    sizes = f"{count / 1e6:.2f} M parameters" + (f" ({frozen / 1e6:.2f} M frozen)" if frozen else "")
    return f"{config.name} on {' + '.join(config.modalities)}, {fusion}, {sizes}"


def check_backend(device: torch.device, amp: torch.dtype | None) -> None:
    """Triton has miscompiled kernels on real hardware, so they are checked on this card before they are trusted."""
    if fusedops.get_backend() == "triton" and (reason := why_kernels_cannot_run(device)):
        raise ValueError(f"the triton backend cannot run: {reason}")
    if device.type == "cuda":
        try:
            require_correct_kernels(device, [torch.float32, amp] if amp else [torch.float32])
        except RuntimeError as mismatch:
            raise ValueError(str(mismatch)) from mismatch
