"""The ways in which a command ends early, and their exit codes."""

import importlib

FAILED, REFUSED, UNFINISHED = 1, 2, 75


class Refusal(Exception):
    """What was asked for can't be done; the message says why."""


class Unfinished(Exception):
    """The run stopped with its rows saved, and a fresh process can continue it."""


def require_detectors(needer: str) -> None:
    try:
        importlib.import_module("fusedet.nets.zoo")
    except ImportError as error:
        raise Refusal(f'{needer} needs the detectors: pip install "fusedops[detect]" ({error})') from error
