"""From the names and ids in label files to a class list."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fusedet.data.labels import Box


def class_key(name: str) -> str:
    """What two spellings of one class share: case, spacing and underscores don't count."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def index_by_key(classes: Sequence[str], origin: object) -> dict[str, int]:
    indices: dict[str, int] = {}
    for index, name in enumerate(classes):
        if indices.setdefault(class_key(name), index) != index:
            raise ValueError(f"{origin}: the class {name!r} is listed twice")
    return indices


@dataclass
class ClassMap:
    classes: list[str]
    spellings: Mapping[str, str]
    """From what label files write to a class's name."""
    origin: str
    """Where the names came from, for messages."""
    closed: bool = False
    """Label files hold ids, and one without a name is a fault."""
    regions: Mapping[str, str] = field(default_factory=dict)
    """Names that mark regions to ignore, each with the class that it is ignored for."""

    def __post_init__(self) -> None:
        self._indices = index_by_key(self.classes, self.origin)

    def name_of(self, box: Box) -> str:
        if self.closed and box.name not in self.spellings:
            ids = ", ".join(self.spellings)
            raise ValueError(f"{box.where}: class {box.name} has no name; {self.origin} names only {ids}")
        return self.spellings.get(class_key(box.name), box.name)

    def index_of(self, name: str) -> int | None:
        return self._indices.get(class_key(name))

    def region_of(self, name: str) -> int | None:
        """The class for which a box of this name is a region to ignore."""
        return self.index_of(self.regions[key]) if (key := class_key(name)) in self.regions else None


def select(chosen: Sequence[str] | None, known: Sequence[str], origin: object) -> list[str]:
    """The user's choice among the classes that a file declares."""
    keys = set(map(class_key, known))
    if unknown := [name for name in chosen or () if class_key(name) not in keys]:
        raise ValueError(f"{origin} has no class {unknown[0]!r}; choose from {', '.join(known)}")
    return list(chosen or known)
