"""The table of detectors behind `create_model`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusedet.modalities import MODALITIES
from fusedet.nets.cmee import CMEEDetector
from fusedet.nets.config import OPTIONS, STAGE_STRIDES, ModelConfig, choose
from fusedet.nets.detector import Detector
from fusedet.nets.fusions import BUILT_IN, FUSION_OPTIONS, options_unused_by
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
AS_PRINTED = ("printed_eq19", "printed_eq20", "letterbox")  # format 1 had none of these
_PAPER_CMEE = {"dense_edge": True, "heads": 8, "msffm_shortcut": False, **dict.fromkeys(AS_PRINTED, True)}
OUR_CMEE = {"sum_path": True, "feedback": True, "kv_stride": 4}  # for the `cmee` fusion of cmee-n to cmee-l
_OUR_DETECTOR = {"aligned_loss": True, "double_3x3": True}  # for cmee-n to cmee-l, with any fusion
LATER_DEFAULTS = (*AS_PRINTED, *OUR_CMEE, *_OUR_DETECTOR)  # stored weights and unfinished runs keep their own


def list_models() -> list[str]:
    return list(_NETWORKS)


def family_of(name: str) -> str:
    """Say whether a model is of the "cmee" or the "trimodal" family."""
    if not isinstance(name, str):
        raise TypeError(f"a model goes by its name here, got {type(name).__name__}; train takes a file as weights=")
    if name not in _NETWORKS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(_NETWORKS)}")
    return name.split("-")[0]


def mit_model_of(first_width: int, depths: tuple[int, ...]) -> str:
    """The name of the tri-modal model of this shape."""
    for name, network in _NETWORKS.items():
        if network.keywords.get("depths") == depths and network.keywords["widths"][0] == first_width:
            return name
    raise ValueError(f"no MiT from b0 to b5 starts {first_width} wide and has the depths {depths}")


def _defaults_of(name: str, fusion: str) -> dict[str, Any]:
    if name == "cmee-paper":
        return _PAPER_CMEE
    if family_of(name) != "cmee":
        return {}
    return _OUR_DETECTOR | (OUR_CMEE if fusion == "cmee" else {})


def model_config(name: str, **options: Any) -> ModelConfig:
    """Check the options, and fill in the model's defaults for those that are absent or None."""
    family = _FAMILY_DEFAULTS[family_of(name)]
    choose("model option", list(options), OPTIONS)
    values = family | {key: value for key, value in options.items() if value is not None}
    unused = options_unused_by(values["fusion"])
    left_out = unused if values["fusion"] in BUILT_IN else FUSION_OPTIONS
    defaults = _defaults_of(name, values["fusion"])
    values = {key: value for key, value in defaults.items() if key not in left_out} | values
    values["modalities"] = choose("modality", values["modalities"], MODALITIES)
    values["stages"] = choose(f"{name} stage", values["stages"], STAGE_STRIDES)
    values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}  # as JSON gives them
    config = ModelConfig(name, **values)
    for option in config.changed(unused):
        owners = [fusion for fusion in BUILT_IN if option not in options_unused_by(fusion)]
        raise ValueError(f"{option}: only the {' or '.join(owners)} fusion has this option, not {config.fusion}")
    return config


def upgrade_options(stored: dict[str, Any]) -> dict[str, Any]:
    """Options as format 1 stored them, with the meaning that they had: it kept some that the fusion never got."""
    fusion = stored.get("fusion", "cmee")
    ignored = options_unused_by(fusion) if fusion in BUILT_IN else FUSION_OPTIONS
    ignored = [*ignored, "kv_stride"] if fusion == "cmx" else ignored
    return stored | {option: getattr(ModelConfig, option) for option in (*ignored, *AS_PRINTED)}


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
