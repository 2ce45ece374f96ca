"""The ways in which a command ends early, and their exit codes."""

FAILED, REFUSED, UNFINISHED = 1, 2, 75


class Refusal(Exception):
    """What was asked for can't be done; the message says why."""


class Unfinished(Exception):
    """The run stopped with its rows saved, and a fresh process can continue it."""
