"""Reading YAML files safely, and telling a set's own from others that lie beside it."""

import re
from pathlib import Path
from typing import Any

import yaml

from fusedet.data.files import entries, read_text
from fusedet.data.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH

YAML_EXTENSIONS = (".yaml", ".yml")
_LOADER: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_DATA_KEY = re.compile(
    rb"""(?m)^(?:[\x80-\xff]*|\{\s*)["']?(?:(?:names|nc)["']?\s*:"""
    rb"""|(?:train|val|test)(?:_rgb|_ir)?["']?\s*:(?![ \t]*\r?\n\s+\w+:\s))"""  # not a block of a trainer's settings
)


def read_yaml(path: Path) -> dict[str, Any]:
    """Every scalar stays text, so a class called `no` or `007` keeps its name."""
    text, depth = read_text(path, MAX_YAML_BYTES), 0
    try:
        for event in yaml.parse(text, _LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            where = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
            if getattr(event, "tag", None):
                raise ValueError(f"{where}: YAML tags are not allowed")
            if depth > MAX_YAML_DEPTH:
                raise ValueError(f"{where}: nested past the limit of {MAX_YAML_DEPTH} levels")
        content = yaml.load(text, _LOADER)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: malformed YAML: {' '.join(str(error).split())}") from None
    return content if isinstance(content, dict) else {}


def yaml_files(folder: Path) -> dict[Path, dict[str, Any]]:
    """A folder's YAML files. One that can't be read is refused only if it has a data set's keys."""
    contents = {}
    for path in sorted(
        Path(e.path) for e in entries(folder) if e.name.lower().endswith(YAML_EXTENSIONS) and e.is_file()
    ):
        try:
            contents[path] = read_yaml(path)
        except ValueError:
            with path.open("rb") as file:
                if _DATA_KEY.search(file.read(MAX_YAML_BYTES).replace(b"\0", b"")):  # in UTF-16 too
                    raise
    return contents
