"""Keeping parts of a model as they are."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn


def freeze(model: nn.Module, parts: Sequence[str]) -> None:
    """Fix the weights and running statistics under these names, in which `*` matches anything. Call after `train()`."""
    names = [name for name, _ in model.named_parameters()]
    for part in parts:
        if not any(_is_under(name, [part]) for name in names):
            outer = (name.split(".")[: 1 + name.startswith("backbone.")] for name in names)
            known = ", ".join(dict.fromkeys(map(".".join, outer)))
            raise ValueError(f"cannot freeze {part!r}: the model's parts are {known}, and those within them")
    if all(_is_under(name, parts) for name in names):
        raise ValueError(f"freezing {', '.join(parts)} leaves nothing to train")
    for name, weight in model.named_parameters():
        if _is_under(name, parts):
            weight.requires_grad_(False)
    for name, module in model.named_modules():
        if _is_under(name, parts) and getattr(module, "track_running_stats", False):
            module.eval()


def _is_under(name: str, parts: Sequence[str]) -> bool:
    return any(fnmatchcase(f"{name}.", f"{part}.*") for part in parts)
