"""A recipe's fields and its augmentation's as one flat set of options, from keywords, flags or a YAML file."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from fusedet.data.find.yaml_file import YAML_EXTENSIONS, read_yaml
from fusedet.training.augment.draw import Augmentation
from fusedet.training.recipes import Recipe

_AUGMENTATION = get_type_hints(Augmentation)
_TYPES = {name: kind for name, kind in get_type_hints(Recipe).items() if kind is not Augmentation} | _AUGMENTATION
RECIPE_OPTIONS = (*_TYPES, "augmentation")
_NOTHING = ("none", "null", "~", "")


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known) + [each for each in known if name in each.split("_")]
            advice = f"did you mean {' or '.join(dict.fromkeys(near))}?" if near else f"choose from {', '.join(known)}"
            raise ValueError(f"unknown option {name!r}; {advice}")


def parsed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, and each of its field's type. None is left out, unless the field can be None."""
    flat = dict(options)
    group = flat.pop("augmentation", None) or {}
    group = asdict(group) if isinstance(group, Augmentation) else group
    if not isinstance(group, Mapping):
        raise ValueError(f"augmentation must hold options such as mosaic and scale, got {group!r}")
    refuse_unknown(group, _AUGMENTATION)
    refuse_unknown(flat, RECIPE_OPTIONS)
    return {
        name: _typed(name, value, _TYPES[name])
        for name, value in {**group, **flat}.items()
        if value is not None or NoneType in get_args(_TYPES[name])
    }


def _typed(name: str, value: Any, kind: Any) -> Any:
    is_nothing = value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)
    if isinstance(kind, UnionType):
        return None if is_nothing else _typed(name, value, get_args(kind)[0])
    if get_origin(kind) is tuple:
        parts = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(parts, Iterable) or isinstance(parts, Mapping):
            raise ValueError(f"{name} must be a list, got {value!r}")
        return () if is_nothing else tuple(_typed(name, part, get_args(kind)[0]) for part in parts)
    if kind is str:
        return str(value).strip()
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number, such as 2 or 0.5, got {value!r}") from None
    if kind is int and not number.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    return kind(number)


def with_options(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """`options` are `parsed`. A rate among them is not scaled with the batch, unless they say so."""
    drawn = {name: value for name, value in options.items() if name in _AUGMENTATION}
    own = {name: value for name, value in options.items() if name not in drawn}
    if "lr" in own:
        own.setdefault("lr_batch", 0)
    return replace(recipe, augmentation=replace(recipe.augmentation, **drawn), **own)


def read_recipe(recipe: str | Path) -> tuple[str, dict[str, Any]]:
    """The name of a built-in recipe and the options to put over it, from that name or from a YAML file."""
    path = Path(recipe)
    if path.suffix.lower() not in YAML_EXTENSIONS:
        return str(recipe), {}
    options = {name.replace("-", "_"): value for name, value in read_yaml(path).items()}
    try:
        if not options:
            raise ValueError("no options found; write one a line, such as `epochs: 100`")
        refuse_unknown(options, ("base", *RECIPE_OPTIONS))
        return str(options.pop("base", "default")), parsed(options)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
