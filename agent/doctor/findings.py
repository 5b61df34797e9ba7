"""What `bayplan doctor` says of one thing."""

from collections.abc import Iterable
from typing import NamedTuple

from agent.policy.values import listed

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    check: str
    level: str
    message: str
    remedy: str = ""


def told(check: str, level: str, sentence: str, remedy: str) -> Finding:
    """For a message from elsewhere, which usually ends in its own remedy."""
    message, semicolon, own = sentence.rpartition("; ")
    return Finding(check, level, message, own) if semicolon else Finding(check, level, sentence, remedy)


def some(names: Iterable[str], most: int = 3) -> str:
    every = list(names)
    return listed(every if len(every) <= most + 1 else [*every[:most], f"{len(every) - most} more"], "and")
