"""The table of detectors behind `create_model`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusedet.modalities import MODALITIES
from fusedet.nets.cmee import CMEEDetector
from fusedet.nets.config import OPTIONS, ModelConfig, choose
from fusedet.nets.detector import Detector
from fusedet.nets.fusions import check_fusion
from fusedet.nets.trimodal import TriModalDetector

_NARROW, _WIDE = (32, 64, 160, 256), (64, 128, 320, 512)
_NETWORKS: dict[str, partial[Any]] = {
    "cmee-n": partial(CMEEDetector, width=0.25, depth=0.33),
    "cmee-s": partial(CMEEDetector, width=0.5, depth=0.33),
    "cmee-m": partial(CMEEDetector, width=0.75, depth=0.67),
    "cmee-l": partial(CMEEDetector, width=1.0, depth=1.0),
    "cmee-paper": partial(CMEEDetector, width=1.0, depth=1.0),
    "trimodal-b0": partial(TriModalDetector, widths=_NARROW, depths=(2, 2, 2, 2)),
    "trimodal-b1": partial(TriModalDetector, widths=_WIDE, depths=(2, 2, 2, 2)),
    "trimodal-b2": partial(TriModalDetector, widths=_WIDE, depths=(3, 4, 6, 3)),
    "trimodal-b3": partial(TriModalDetector, widths=_WIDE, depths=(3, 4, 18, 3)),
    "trimodal-b4": partial(TriModalDetector, widths=_WIDE, depths=(3, 8, 27, 3)),
    "trimodal-b5": partial(TriModalDetector, widths=_WIDE, depths=(3, 6, 40, 3)),
}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "cmee": {"modalities": ("rgb", "thermal"), "fusion": "cmee", "stages": (2, 3, 4), "size": 640},
    "trimodal": {"modalities": ("rgb", "thermal", "event"), "fusion": "mage-bite", "stages": (1, 2, 3, 4)},
}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {"cmee-paper": {"dense_edge": True, "heads": 8, "msffm_shortcut": False}}
_CMEE_ABLATIONS = ("efem", "msffm", "cmffm", "learn_mix", "printed_eq3")


def list_models() -> list[str]:
    return list(_NETWORKS)


def family_of(name: str) -> str:
    """Say whether a model is of the "cmee" or the "trimodal" family."""
    if name not in _NETWORKS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(_NETWORKS)}")
    return name.split("-")[0]


def mit_model_of(first_width: int, depths: tuple[int, ...]) -> str:
    """The name of the tri-modal model of this shape."""
    for name, network in _NETWORKS.items():
        if network.keywords.get("depths") == depths and network.keywords["widths"][0] == first_width:
            return name
    raise ValueError(f"no MiT from b0 to b5 starts {first_width} wide and has the depths {depths}")


def model_config(name: str, **options: Any) -> ModelConfig:
    """Check the options, and fill in the model's defaults for those that are absent or None."""
    family = _FAMILY_DEFAULTS[family_of(name)]
    choose("model option", list(options), OPTIONS)
    values = family | _MODEL_DEFAULTS.get(name, {}) | {key: v for key, v in options.items() if v is not None}
    values["modalities"] = choose("modality", values["modalities"], MODALITIES)
    values["stages"] = choose(f"{name} stage", values["stages"], family["stages"])
    check_fusion(values["fusion"])
    values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}  # as JSON gives them
    config = ModelConfig(name, **values)
    ablated = [option for option in _CMEE_ABLATIONS if getattr(config, option) != getattr(ModelConfig, option)]
    if ablated and config.fusion != "cmee":
        raise ValueError(f"{', '.join(ablated)}: only the cmee fusion has this option, not {config.fusion}")
    return config


def build_model(config: ModelConfig, pretrained: bool = False) -> Detector:
    if pretrained and config.backbone is None:
        raise ValueError("pretrained weights come with a timm backbone: name one, such as resnet18.a1_in1k")
    return _NETWORKS[config.name](config, pretrained=pretrained)


def create_model(
    name: str,
    num_classes: int | None = None,
    *,
    classes: Sequence[str] | None = None,
    pretrained: bool = False,
    **options: Any,
) -> Detector:
    """Make a detector with fresh weights.

    Give `num_classes`, or the names in `classes`. `options` are the fields of `ModelConfig`: `fusion`, `stages`,
    `modalities`, `streams`, `size`, `backbone` and so on. `pretrained` downloads the timm backbone's weights.
    """
    if classes is None:
        if num_classes is None or num_classes < 1:
            raise ValueError(f"num_classes must be at least 1, got {num_classes}")
        classes = [str(label) for label in range(num_classes)]
    if num_classes not in (None, len(classes)):
        raise ValueError(f"num_classes is {num_classes}, but classes has {len(classes)} names")
    return build_model(model_config(name, classes=tuple(classes), **options), pretrained)
