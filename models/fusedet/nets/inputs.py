"""Checking the types and shapes that a detector is called with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ELSEWHERE = "fusedet.predict(model, rgb=..., thermal=...) takes paths, Pillow images and numpy arrays"
_ROW_SHAPES = {"boxes": ((4,),), "corners": ((4, 2), (8,))}


def as_images(images: Any) -> list[Any]:
    expected = "images must be a (B, C, H, W) batch or a list of images"
    if isinstance(images, Tensor) and images.ndim != 4:
        raise ValueError(f"{expected}, got {tuple(images.shape)}")
    if not isinstance(images, Iterable) or isinstance(images, str | bytes | np.ndarray | Mapping):
        raise ValueError(f"{expected}, as tensors, got {type(images).__name__}; {_ELSEWHERE}")
    return list(images)


def check_image(image: Any) -> None:
    if not isinstance(image, Tensor):
        raise ValueError(f"an image must be a float (C, H, W) tensor, got {type(image).__name__}; {_ELSEWHERE}")
    if image.ndim != 3 or not image.is_floating_point() or not image.numel():
        raise ValueError(f"an image must be a float (C, H, W) in [0, 1], got {image.dtype} {tuple(image.shape)}")


def check_targets(targets: Any, images: int, classes: int) -> None:
    if not isinstance(targets, Sequence):
        raise ValueError(f"targets must be a list with a dict for each image, got {type(targets).__name__}")
    if len(targets) != images or not images:
        raise ValueError(f"need one target for each image, got {len(targets)} for {images} images")
    for target in targets:
        key = "corners" if isinstance(target, Mapping) and "corners" in target else "boxes"
        if not isinstance(target, Mapping) or not all(isinstance(target.get(k), Tensor) for k in (key, "labels")):
            raise ValueError(f'a target must be a dict with the tensors "{key}" and "labels"')
        rows, count = target[key], target["labels"].numel()
        if (count or rows.numel()) and rows.shape not in [(count, *shape) for shape in _ROW_SHAPES[key]]:
            wanted = (count, *_ROW_SHAPES[key][0])
            raise ValueError(f'"{key}" must be {wanted} for {count} labels, got {tuple(rows.shape)}')
    labels = torch.cat([target["labels"] for target in targets])
    if len(unknown := labels[(labels < 0) | (labels >= classes)]):
        raise ValueError(f"labels must be from 0 to {classes - 1}, got {unknown[0].item()}")
