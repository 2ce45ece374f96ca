"""Weights as safetensors files that carry the model's config, its class names, a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fusedet.data.options import CAMERA_OPTIONS
from fusedet.data.record import load_data_record
from fusedet.files import write_atomically
from fusedet.header import FORMAT_VERSION, opened, weights_file
from fusedet.header import READABLE_VERSIONS as READABLE_VERSIONS
from fusedet.header import WEIGHTS_NAME as WEIGHTS_NAME
from fusedet.nets.config import ModelConfig
from fusedet.nets.detector import Detector
from fusedet.nets.zoo import LATER_DEFAULTS, build_model, model_config, upgrade_options


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damage(tensors: Mapping[str, Tensor], header: Mapping[str, Any], checksum: str | None) -> str | None:
    if header["format_version"] > 1 and checksum != _checksum(tensors, header):
        return "its checksum doesn't match"
    if spoilt := next((key for key, tensor in tensors.items() if not tensor.isfinite().all()), None):
        return f"{spoilt} has values that aren't finite"
    if header["format_version"] == 1:  # no checksum, but a copy that broke off leaves whole layers zero
        layers = [tensor for key, tensor in tensors.items() if tensor.ndim > 1 and key.endswith(".weight")]
        if sum(layer.numel() for layer in layers if not layer.any()) > 0.1 * sum(map(Tensor.numel, layers)):
            return "many of its layers are all zero"
    return None


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Store tensors and a JSON header. One metadata key keeps the file's bytes repeatable."""
    header = {"kind": kind, "format_version": FORMAT_VERSION, **header}
    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    metadata = {"fusedet": json.dumps(header | {"checksum": _checksum(stored, header)})}
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` stored, refusing other files, damaged ones and newer versions."""
    with opened(path, kind) as (file, header):
        # Copies, so that no tensor stays mapped to a file that training goes on to replace.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    checksum = header.pop("checksum", None)
    if damage := _damage(tensors, header, checksum):
        raise ValueError(f"{path} is damaged: {damage}")
    return tensors, header


def save_model(model: nn.Module, path: str | Path) -> None:
    """Write a file that `load_model` rebuilds the model from. It may be wrapped, as by `torch.compile` or DDP."""
    inside = [each for each in model.modules() if isinstance(each, Detector)] if isinstance(model, nn.Module) else []
    if len(inside) != 1:
        raise TypeError(f"save_model takes a detector and then a path, got {type(model).__name__}")
    write_tensors(Path(path), "weights", inside[0].state_dict(), {"config": asdict(inside[0].config)})


def read_weights(path: str | Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the state dict and the stored config of a run folder or a weights file."""
    path = Path(path)
    tensors, header = read_tensors(weights_file(path), "weights")
    config = {name: getattr(ModelConfig, name) for name in LATER_DEFAULTS} | header.get("config", {})
    if header["format_version"] == 1:
        recorded = load_data_record(path).get("options", {})
        config = upgrade_options(config) | {name: recorded[name] for name in CAMERA_OPTIONS if name in recorded}
    return tensors, config


def load_model(path: str | Path, device: str | torch.device = "cpu") -> Detector:
    """Load a run folder or a weights file, in eval mode. Nothing is unpickled or downloaded."""
    tensors, config = read_weights(path)
    try:
        with torch.random.fork_rng(devices=[]):
            model = build_model(model_config(**config))
        model.load_state_dict(tensors)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: cannot rebuild its model: {str(error)[:500]}") from error
    return model.to(device).eval()
