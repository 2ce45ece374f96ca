"""Weights as safetensors files that carry the model's config, its class names and a format version."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fusedet.files import write_atomically
from fusedet.nets.detector import Detector
from fusedet.nets.zoo import build_model, model_config

WEIGHTS_NAME = "weights.safetensors"
FORMAT_VERSION = 1


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Store tensors and a JSON header. One metadata key keeps the file's bytes repeatable."""
    metadata = {"fusedet": json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **header})}
    stored = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(stored, metadata))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what `write_tensors` stored, refusing other files and other versions."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such {kind} file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["fusedet"])
            found, version = header["kind"], header["format_version"]
            # Copies, so that no tensor stays mapped to a file that training goes on to replace.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        hint = "; `fusedet convert` imports the tri-modal authors' checkpoints" if path.suffix == ".pth" else ""
        raise ValueError(f"{path} is damaged, or is not a fusedet {kind} file ({error}){hint}") from error
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}: upgrade it")
    if found != kind:
        raise ValueError(f"{path} is a {found} file, not a {kind} file")
    return tensors, header


def save_model(model: Detector, path: str | Path) -> None:
    """Write a file that `load_model` rebuilds the model from."""
    write_tensors(Path(path), "weights", model.state_dict(), {"config": asdict(model.config)})


def read_weights(path: str | Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the state dict and the stored config of a run folder or a weights file."""
    path = Path(path)
    tensors, header = read_tensors(path / WEIGHTS_NAME if path.is_dir() else path, "weights")
    return tensors, header.get("config", {})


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
