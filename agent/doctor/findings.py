"""The result of one check of `bayplan doctor`."""

from collections.abc import Iterable
from typing import NamedTuple

from agent.policy.values import listed

OK, ADVICE, WARNING, PROBLEM = "ok", "advice", "warning", "problem"


class Finding(NamedTuple):
    check: str
    level: str
    message: str
    remedy: str = ""


def from_message(check: str, level: str, sentence: str, default_remedy: str) -> Finding:
    """Splits an error's message, which usually has its own remedy after a semicolon."""
    message, semicolon, remedy = sentence.rpartition("; ")
    if semicolon:
        return Finding(check, level, message, remedy)
    return Finding(check, level, sentence, default_remedy)


def short_list(names: Iterable[str], most: int = 3) -> str:
    """Such as "a, b, c and 2 more"."""
    shown = list(names)
    if len(shown) > most + 1:
        shown = [*shown[:most], f"{len(shown) - most} more"]
    return listed(shown, "and")
