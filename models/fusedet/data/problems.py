"""What is wrong with a data set, and how it is told."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

log = logging.getLogger("fusedet")

FAULT = "faults"
_FAULTS_SHOWN = 10
_EXAMPLES_SHOWN = 3


class Problem(NamedTuple):
    """One finding. A fault stops a run; any other kind says what was done about it."""

    kind: str
    where: str


def by_kind(problems: Iterable[Problem]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for problem in dict.fromkeys(problems):
        groups[problem.kind].append(problem.where)
    return dict(groups)


def some_of(places: Sequence[str], shown: int = _EXAMPLES_SHOWN, separator: str = ", ") -> str:
    rest = [f"and {len(places) - shown:,} more"] if len(places) > shown else []
    return separator.join([*places[:shown], *rest])


def announce(problems: Iterable[Problem], *, skip_bad: bool) -> None:
    """Refuse if there are faults, and log one line for each other kind of problem."""
    groups = by_kind(problems)
    faults = groups.pop(FAULT, [])
    if faults and not skip_bad:
        raise ValueError(
            some_of(faults, _FAULTS_SHOWN, "\n")
            + "\n`fusedet inspect` lists every problem, and --skip-bad leaves these pairs out."
        )
    for fault in faults:
        log.warning("left out: %s", fault)
    for kind, places in groups.items():
        log.warning("%s (%d): %s", kind, len(places), some_of(places))
