"""Pairing files by stem."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fusedet.data.files import entries, split_name
from fusedet.data.problems import FAULT, Problem

_COMPANIONS = frozenset({".txt", ".xml", ".json", ".yaml", ".yml", ".cache", ".names", ".md"})


def files_in(folder: Path) -> Iterator[tuple[str, str]]:
    return ((entry.name, entry.path) for entry in entries(folder))


class Listing:
    """The files of one type, by stem. `ending` is what follows the stem in their names."""

    def __init__(self, files: Iterable[tuple[str, str]], extensions: frozenset[str], ending: str = "") -> None:
        self.paths: dict[str, str] = {}
        self.rivals: dict[str, str] = {}
        """Second files with a stem, which make its pairing ambiguous."""
        self.strays: list[str] = []
        """What is neither of this type nor known to lie beside it."""
        for name, path in files:
            stem, extension = split_name(name)
            if extension not in extensions:
                if extension not in _COMPANIONS:
                    self.strays.append(path)
            elif stem.lower().endswith(ending.lower()):
                stem = stem[: len(stem) - len(ending)]
                if self.paths.setdefault(stem, path) != path:
                    self.rivals[stem] = path

    def ambiguity(self, stem: str) -> Problem | None:
        if stem in self.rivals:
            return Problem(FAULT, f"{self.paths[stem]} and {self.rivals[stem]} have the same stem")
        return None


def pairing_fault(stem: str, rgb: Listing, thermal: Listing) -> Problem | None:
    """Why a stem that at least one sensor has gives no pair."""
    if stem not in thermal.paths:
        return Problem(FAULT, f"{rgb.paths[stem]}: no thermal image has the stem {stem!r}")
    if stem not in rgb.paths:
        return Problem(FAULT, f"{thermal.paths[stem]}: no RGB image has the stem {stem!r}")
    return rgb.ambiguity(stem) or thermal.ambiguity(stem)
