"""Importing checkpoints made by the tri-modal authors' code (github.com/radlab-sketch/trimodal-uav-det)."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fusedet.nets.detector import Detector
from fusedet.nets.zoo import create_model, mit_model_of

# Their model saw values of 0 to 255, normalised with statistics that are meant for 0 to 1.
THEIR_MEAN = tuple(mean / 255 for mean in (0.485, 0.456, 0.406, 0.5, 0.5))
THEIR_STD = tuple(std / 255 for std in (0.229, 0.224, 0.225, 0.5, 0.5))
THEIR_SHORT_SIDE, THEIR_LONG_SIDE = 800, 1333
THEIR_CLASS = "vehicle"

_ENCODER = "backbone.encoder."
_STAGE_PARTS = {
    r"patch_embed(\d)\.proj": "embed",
    r"patch_embed(\d)\.norm": "embed_norm",
    r"block(\d)": "blocks",
    r"norm(\d)": "norm",
}
_RENAMES = {
    r"attn\.sr": "attn.reduce",
    r"dwconv\.dwconv": "depthwise",
    r"channel_weights\.mlp\.0": "channel_hidden",
    r"channel_weights\.mlp\.2": "channel_out",
    r"spatial_weights\.mlp\.0": "spatial_hidden",
    r"spatial_weights\.mlp\.2": "spatial_out",
    r"channel_emb\.residual": "shortcut",
    r"channel_emb\.channel_embed\.0": "reduce",
    r"channel_emb\.channel_embed\.1": "depthwise",
    r"channel_emb\.channel_embed\.3": "expand",
    r"channel_emb\.channel_embed\.4": "expand_norm",
    r"channel_emb\.norm": "norm",
}
_PER_STREAM = {
    "channel_proj": "narrow",
    "cross_attn.kv": "attention.project",
    "end_proj": "widen",
    "norm": "stream_norm",
}


def read_released(path: Path) -> dict[str, Tensor]:
    """The state dict in one of their files. Nothing but tensors and plain containers is unpickled."""
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path} is damaged, or holds objects other than tensors, which are not loaded") from error
    if isinstance(content, Mapping):
        content = content.get("model_state_dict", content.get("state_dict", content))
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ValueError(f"{path} holds no state dict, bare or under model_state_dict or state_dict")
    return {str(key).removeprefix("module."): tensor for key, tensor in content.items()}


def convert(path: str | Path, classes: Sequence[str] | None = None) -> Detector:
    """A detector that predicts as the checkpoint did, with its normalisation and its resizing."""
    theirs = read_released(Path(path))
    try:
        width = theirs[f"{_ENCODER}patch_embed1.proj.weight"].shape[0]
        num_classes = theirs["roi_heads.box_predictor.cls_score.weight"].shape[0] - 1
    except (KeyError, IndexError) as error:
        raise ValueError(f"{path} is not a checkpoint of the tri-modal authors' model: it lacks {error}") from None
    depths = tuple(len(_indices(theirs, f"block{stage}")) for stage in (1, 2, 3, 4))
    try:
        model = create_model(
            mit_model_of(width, depths),
            num_classes,
            classes=classes or ([THEIR_CLASS] if num_classes == 1 else None),
            fusion="cmx",
            stages=[index + 1 for index in _indices(theirs, "MAGEs")],
            size=THEIR_LONG_SIDE,
            short_side=THEIR_SHORT_SIDE,
            mean=THEIR_MEAN,
            std=THEIR_STD,
        )
        model.load_state_dict(dict(_translate(key, tensor) for key, tensor in theirs.items()))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{path} does not fit the released model: {str(error)[:500]}") from error
    return model.eval()


def _indices(theirs: Mapping[str, Tensor], modules: str) -> set[int]:
    return {int(found[1]) for key in theirs if (found := re.match(rf"{_ENCODER}{modules}\.(\d+)\.", key))}


def _translate(key: str, tensor: Tensor) -> tuple[str, Tensor]:
    """Our key for one of theirs, and its tensor in our order."""
    if not key.startswith(_ENCODER):  # torchvision's parts have the same names in both
        return key, tensor
    key = key.removeprefix(_ENCODER)
    for theirs, ours in _STAGE_PARTS.items():
        if found := re.fullmatch(rf"(extra_)?{theirs}(\..+)", key):
            key = f"streams.{1 if found[1] else 0}.stages.{int(found[2]) - 1}.{ours}{found[3]}"
    if found := re.fullmatch(r"(MAGE|BiTE)s\.(\d)(\..+)", key):
        key = f"fusions.{int(found[2]) + 1}.{'rectify' if found[1] == 'MAGE' else 'merge'}{found[3]}"
    for theirs, ours in _PER_STREAM.items():
        key = key.replace(f"cross.{theirs}1", f"{ours}.0").replace(f"cross.{theirs}2", f"{ours}.1")
    for theirs, ours in _RENAMES.items():
        key = re.sub(theirs, ours, key)
    if ".channel_out." in key or ".spatial_out." in key:  # their second gate is our first
        tensor = tensor.roll(len(tensor) // 2, dims=0)
    return _ENCODER + key, tensor
