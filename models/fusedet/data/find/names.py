"""The class names in a set's `classes.txt` or YAML file."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from fusedet.data.files import entries, read_lines
from fusedet.data.find.found import Found
from fusedet.data.find.yaml_file import read_yaml, yaml_files
from fusedet.data.find.yaml_paths import split_keys
from fusedet.data.labels import NAMES_FILES
from fusedet.data.limits import MAX_YAML_BYTES

_COMMENT = re.compile(r"^(?:#|//|/\*|--\s|;|%|nc\s*[:=]).*|\s+(?:#\s|//).*|^[-=,\s]+$")
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;]\s*|\.?\s+)(.+)")
_COLUMN = r"(?:class|category|label|name|id|index)"
_PLURAL = r"(?:classes|categories|labels|names)"
_WORD = rf"(?:{_PLURAL}|{_COLUMN}|list|of|object|yolo|\d+)"
_TITLE = rf"(?=.*(?:{_COLUMN}|{_PLURAL}))(?:{_PLURAL}|{_WORD}(?:[\W_]{{0,3}}{_WORD}){{1,5}})\W*"
_HEADER = re.compile(rf".*:|\[\w+\]|{_TITLE}|.*\b(?:class|category|label) names", re.IGNORECASE)
_MAYBE_HEADER = re.compile(rf"{_COLUMN}|(?:.*[\W_])?{_PLURAL}\b.*", re.IGNORECASE)
_TRAILING_ID = re.compile(r"(.+?)\s*[:,;=\t]\s*(\d+)")


def _yaml_names(path: Path, content: dict[str, Any]) -> dict[str, str]:
    if "kpt_shape" in content:
        raise ValueError(f"{path}: its labels' keypoints would be read as corners; keep their first five columns")
    names = content.get("names", [])
    names = dict(zip(map(str, range(len(names))), names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) and v for k, v in names.items()):
        raise ValueError(f"{path}: `names` must be a list of class names, or a mapping from id to name")
    return {str(int(key)): names[key].strip() for key in sorted(names, key=int)}


def _numbered(lines: list[str]) -> dict[str, str]:
    if all(trailing := [_TRAILING_ID.fullmatch(line) for line in lines]) and not any(map(_NUMBERED.fullmatch, lines)):
        lines = [f"{match[2]} {match[1]}" for match in filter(None, trailing)]
    matches = sorted(filter(None, map(_NUMBERED.fullmatch, lines)), key=lambda match: int(match[1]))
    names = {str(int(match[1])): match[2] for match in matches}
    # Names such as "2 wheeler" and "4 wheeler" start with a number too, but those numbers don't start at 0 or 1.
    return names if len(names) == len(lines) and names.keys() & {"0", "1"} else {}


def _is_header(first: str, rest: list[str]) -> bool:
    counts_them = first == str(len(rest)) and not any(map(str.isdecimal, rest))
    return bool(rest) and (counts_them or bool(_HEADER.fullmatch(first)) or "0" in _numbered(rest))


def _text_names(path: Path) -> dict[str, str]:
    written = read_lines(path, MAX_YAML_BYTES)
    lines = {number: name for number, line in written if (name := _COMMENT.sub("", line))}
    texts = list(lines.values())
    if texts and not _numbered(texts) and _is_header(texts[0], texts[1:]):
        del lines[min(lines)], texts[0]
    if not texts or _numbered(texts):
        return _numbered(texts)
    remedy = "delete it, or start each line with its id"
    underlined = re.fullmatch(r"[-=]{3,}", dict(written).get(min(lines) + 1, ""))
    if len(texts) > 1 and (underlined or _MAYBE_HEADER.fullmatch(texts[0])):
        raise ValueError(f"{path}, line {min(lines)}: {texts[0]!r} may be a header or a class; {remedy}")
    # Some tools give a blank line an id and some don't. One after every name is only spacing.
    steps = {a + 1: b - a for (a, _), (b, _) in pairwise(written) if min(lines) <= a < max(lines)}
    if set(steps.values()) - {1} and (set(steps.values()) != {2} or len(steps) == 1):
        blank = next(number for number, step in steps.items() if step > 1)
        raise ValueError(f"{path}, line {blank}: a blank line between names may or may not take an id; {remedy}")
    return {str(index): name for index, name in enumerate(texts)}


def find_names(path: Path, found: Found) -> tuple[Path | None, dict[str, str]]:
    """The nearest file that names the classes, and its names by id."""
    if path.is_file() and (names := _yaml_names(path, read_yaml(path))):
        return path, names
    between = [parent for folder in found.label_places for parent in folder.parents if found.root in parent.parents]
    for folder in filter(Path.is_dir, dict.fromkeys([found.root, path, *between, *found.label_places])):
        contents = yaml_files(folder)
        # Beside a set's own file, one that has neither splits nor a class count names other things, such as cameras.
        own = {file: each for file, each in contents.items() if split_keys(each) or "nc" in each}
        chosen = own if any("names" in each for each in own.values()) else contents
        named = {file: _yaml_names(file, content) for file, content in chosen.items()}
        named |= {Path(e.path): _text_names(Path(e.path)) for e in entries(folder) if e.name.lower() in NAMES_FILES}
        candidates = [(file, names) for file, names in sorted(named.items()) if names]
        if any(names != candidates[0][1] for _, names in candidates):
            files = " and ".join(str(file) for file, _ in candidates)
            raise ValueError(f"{files} name the classes differently; give the right YAML file as the data set")
        if candidates:
            return candidates[0]
    return None, {}
