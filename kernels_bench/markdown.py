"""Markdown tables, aligned so that they also read well in a terminal."""

from collections.abc import Sequence


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Columns that are empty throughout are left out."""
    if not lines:
        return "Nothing was measured."
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in zip(*columns)]
    return "\n".join([text[0], "| " + " | ".join("-" * width for width in widths) + " |", *text[1:]])
