"""Pairing files by stem."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fusedet.data.files import entries, split_name
from fusedet.data.find.sensors import split_ending
from fusedet.data.problems import FAULT, Problem

_COMPANIONS = frozenset({".txt", ".xml", ".json", ".yaml", ".yml", ".cache", ".names", ".md"})


def files_in(folder: Path, prefix: str = "") -> Iterator[tuple[str, str]]:
    return ((prefix + entry.name, entry.path) for entry in entries(folder))


class Listing:
    """The files of one type, by stem."""

    def __init__(self, files: Iterable[tuple[str, str]] = (), extensions: frozenset[str] = frozenset()) -> None:
        self.paths: dict[str, str] = {}
        self.rivals: dict[str, str] = {}
        """Second files with a stem, which make its pairing ambiguous."""
        self.strays: list[str] = []
        """What is neither of this type nor known to lie beside it."""
        self.written: dict[str, str] = {}
        """Where sensors' endings were taken off, the stems with them."""
        for name, path in files:
            stem, extension = split_name(name)
            if extension in extensions:
                self._add(stem, path)
            elif extension not in _COMPANIONS:
                self.strays.append(path)

    def _add(self, stem: str, path: str) -> None:
        if self.paths.setdefault(stem, path) != path:
            self.rivals[stem] = path

    def endings(self) -> set[str | None]:
        """The sensors whose endings the stems have, and None if some have none."""
        return {split_ending(stem)[1] for stem in self.paths}

    def ending_in(self, sensors: Collection[str | None]) -> "Listing":
        """The files with these sensors' endings, by their stems without them."""
        bare = Listing()
        bare.strays = list(self.strays)
        for written, path in (*self.paths.items(), *self.rivals.items()):
            stem, sensor = split_ending(written)
            if sensor in sensors:
                bare._add(stem, path)
                bare.written[stem] = written
            elif sensor is None:
                bare.strays.append(path)
        return bare

    def ambiguity(self, stem: str) -> Problem | None:
        if stem in self.rivals:
            return Problem(FAULT, f"{self.paths[stem]} and {self.rivals[stem]} have the same stem")
        return None


def paired(rgb: Listing, thermal: Listing) -> tuple[Listing, Listing]:
    """Both sensors' files by the stems that pair them: less the sensors' endings, where that pairs more."""
    common = rgb.paths.keys() & thermal.paths.keys()
    same = next((stem for stem in common if rgb.paths[stem] == thermal.paths[stem]), min(common, default=None))
    if same is not None and os.path.realpath(rgb.paths[same]) == os.path.realpath(thermal.paths[same]):
        colour, heat = rgb.ending_in({"rgb" if "rgb" in rgb.endings() else None}), thermal.ending_in({"thermal"})
        if colour.paths.keys().isdisjoint(heat.paths):
            raise ValueError(f"{rgb.paths[same]} is named as both the RGB and the thermal image; name one sensor only")
        heat.strays = []  # the same folder's, and among them the RGB files if those have no ending
        return colour, heat
    if len(common) < min(len(rgb.paths), len(thermal.paths)):
        colour, heat = rgb.ending_in({"rgb", None}), thermal.ending_in({"thermal", None})
        if len(colour.paths.keys() & heat.paths.keys()) > len(common):
            return colour, heat
    return rgb, thermal


def pairing_fault(stem: str, rgb: Listing, thermal: Listing) -> Problem | None:
    """Why a stem that at least one sensor has gives no pair."""
    if stem not in thermal.paths:
        return Problem(FAULT, f"{rgb.paths[stem]}: no thermal image has the stem {stem!r}")
    if stem not in rgb.paths:
        return Problem(FAULT, f"{thermal.paths[stem]}: no RGB image has the stem {stem!r}")
    return rgb.ambiguity(stem) or thermal.ambiguity(stem)
