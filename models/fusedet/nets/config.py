"""Everything that defines a detector, as plain data that is stored with its weights."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from fusedet.batch import padded
from fusedet.data.alignment import Homography
from fusedet.data.options import CAMERA_OPTIONS, DataOptions
from fusedet.modalities import CHANNELS, MODALITIES, channels_of

STAGE_STRIDES = {1: 4, 2: 8, 3: 16, 4: 32}
MIN_SIZE, MAX_SIZE = 32, 8192


@dataclass(frozen=True)
class ModelConfig:
    """The options of `create_model`, which fills in each model's defaults.

    A default here is what a release that lacked the option did.
    """

    name: str
    classes: tuple[str, ...]
    modalities: tuple[str, ...]
    fusion: str
    stages: tuple[int, ...]
    size: int | None = None  # frames are scaled to this long side; None keeps their own size
    short_side: int | None = None  # scale to this short side instead, with `size` as the long side's cap
    letterbox: bool = False  # pad to a square of `size`, not just to the next multiple of 32
    printed_eq20: bool = False  # CMEE-Det's loss weights as in the paper
    aligned_loss: bool = False  # in place of CMEE-Det's objectness and focal losses, unless `printed_eq20`
    boxes: str = "horizontal"  # or "oriented"
    streams: int = 2  # 1 is early fusion: all channels enter one backbone
    feedback: bool = False  # each stream adds a stage's fused map to its own before it carries on
    backbone: str | None = None  # a timm model, in place of the family's own
    width: float | None = None  # CMEE-Det's width multiple, in place of the named size's
    double_3x3: bool = False  # CMEE-Det's bottlenecks have two 3x3s up to stride 16, and the neck's are residual
    heads: int | None = None
    kv_stride: int = 1
    mean: tuple[float, ...] = (0.5,) * 5  # for R, G, B, thermal and event in [0, 1]
    std: tuple[float, ...] = (0.25,) * 5
    # How the camera's files were read in training. See `DataOptions`.
    bgr: bool = False
    thermal_range: tuple[float, float] | None = None
    palette: str = "auto"
    align: Homography | None = None
    # Options of the `cmee` fusion.
    efem: bool = True
    msffm: bool = True
    cmffm: bool = True
    learn_mix: bool = True
    printed_eq3: bool = False
    printed_eq19: bool = False
    dense_edge: bool = False
    msffm_shortcut: bool = True
    sum_path: bool = False

    def __post_init__(self) -> None:
        if not self.classes or len(set(self.classes)) < len(self.classes):
            raise ValueError(f"a detector needs one or more distinct class names, got {list(self.classes)}")
        if not self.modalities:
            raise ValueError(f"no modality chosen; choose from {', '.join(MODALITIES)}")
        if self.boxes == "oriented" and not self.name.startswith("cmee"):
            raise ValueError(f"{self.name} finds horizontal boxes only; for oriented boxes choose a cmee model")
        if self.streams not in (1, 2, 3):
            raise ValueError(f"streams must be 1, 2 or 3, got {self.streams}")
        if self.streams == 3 and len(self.modalities) < 3:
            raise ValueError(f"3 streams need rgb, thermal and event, but got {', '.join(self.modalities)}; use 2")
        for option in ("size", "short_side"):
            pixels = getattr(self, option)
            if isinstance(pixels, Iterable):
                raise TypeError(f"{option} is one number, the pixels along a side, got {pixels!r}")
            if pixels is not None and not MIN_SIZE <= pixels <= MAX_SIZE:
                raise ValueError(f"{option} must be between {MIN_SIZE} and {MAX_SIZE} pixels, got {pixels}")
        for option in ("heads", "kv_stride"):
            if getattr(self, option) is not None and getattr(self, option) < 1:
                raise ValueError(f"{option} must be at least 1, got {getattr(self, option)}")
        if self.width is not None and not (self.name.startswith("cmee") and 1 / 64 <= self.width <= 4):
            raise ValueError(f"width is a cmee model's multiple, from 1/64 to 4; got {self.width} for {self.name}")
        if self.printed_eq3 and not self.efem:
            raise ValueError("printed_eq3 changes EFEM, which is switched off")
        if self.printed_eq20 and not self.name.startswith("cmee"):
            raise ValueError(f"printed_eq20 weighs a cmee model's loss, not that of {self.name}")
        if self.aligned_loss and not self.name.startswith("cmee"):
            raise ValueError(f"aligned_loss is a loss for a cmee model's anchors, not for {self.name}")
        if self.double_3x3 and not self.name.startswith("cmee"):
            raise ValueError(f"double_3x3 changes a cmee model's bottlenecks, and {self.name} has none")
        if self.letterbox and not self.size:
            raise ValueError("letterbox pads to a square of size, which is not set")
        object.__setattr__(self, "align", DataOptions(**self.camera, boxes=self.boxes).align)  # checks them all

    @property
    def camera(self) -> dict[str, Any]:
        """The options of `open_dataset` that read files as this model expects."""
        return {name: getattr(self, name) for name in CAMERA_OPTIONS}

    def changed(self, options: Iterable[str]) -> dict[str, Any]:
        """Those of `options` that differ from their defaults."""
        return {name: value for name in options if (value := getattr(self, name)) != getattr(ModelConfig, name)}

    @property
    def channels(self) -> list[int]:
        """Which of R, G, B, thermal and event the model reads."""
        return channels_of(self.modalities)

    @property
    def stream_channels(self) -> list[int]:
        """How many of those each stream takes: a modality each, and the last stream all that are left."""
        counts = [len(CHANNELS[modality]) for modality in self.modalities]
        last = min(self.streams, len(counts)) - 1
        return [*counts[:last], sum(counts[last:])]

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the network sees a frame, before padding."""
        long, short = max(height, width), min(height, width)
        if self.short_side:  # rounded down, as torchvision does
            scale = min(self.short_side / short, (self.size or float("inf")) / long)
            return max(1, int(height * scale)), max(1, int(width * scale))
        scale = self.size / long if self.size else 1.0
        return max(1, round(height * scale)), max(1, round(width * scale))

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        """The size to which a scaled frame is padded."""
        least = (self.size or 0) if self.letterbox else 0
        return padded(max(height, least)), padded(max(width, least))


OPTIONS = tuple(field.name for field in fields(ModelConfig) if field.name != "name")


def choose(kind: str, chosen: Any, valid: Iterable[Any]) -> tuple[Any, ...]:
    """Put a subset, given as a sequence or as text such as "rgb,thermal", in the order of `valid`."""
    by_name = {str(choice): choice for choice in valid}
    if isinstance(chosen, str):
        chosen = [] if chosen == "none" else chosen.replace(",", " ").replace("+", " ").split()
    names = [str(choice) for choice in (chosen if isinstance(chosen, Iterable) else [chosen])]
    for name in names:
        if name not in by_name:
            raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(by_name)}")
    return tuple(choice for name, choice in by_name.items() if name in names)
