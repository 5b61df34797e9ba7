"""Resource limits, as people write them and as the kernel bounds them."""

import re
from typing import NamedTuple

from agent.errors import quoted
from agent.policy.values import NO_LIMIT, listed, with_unit, words

UNLIMITED = 2**64 - 1

IN_BYTES = ("as", "core", "data", "fsize", "memlock", "msgqueue", "rss", "stack")
TYPES = tuple(
    sorted((*IN_BYTES, "cpu", "locks", "nice", "nofile", "nproc", "rtprio", "rttime", "sigpending"))
)


class Limit(NamedTuple):
    soft: int
    hard: int

    def __str__(self) -> str:
        return f"{show(self.soft)}:{show(self.hard)}"


def show(value: int) -> str:
    return "unlimited" if value == UNLIMITED else str(value)


def parse_type(text: str) -> str:
    kind = text.strip().lower().removeprefix("rlimit_")
    if kind not in TYPES:
        raise ValueError(f"{quoted(text)} is no rlimit; use {listed(TYPES)}")
    return kind


def parse_amount(kind: str, value: object) -> int:
    word = str(value).strip().lower()
    if word in NO_LIMIT:
        return UNLIMITED
    if re.fullmatch("[0-9]{1,20}|[0-9]{1,3}(_[0-9]{3}){1,6}", word):
        amount: int | None = int(word)
    else:
        amount = with_unit(word) if kind in IN_BYTES else None
    if amount is not None and amount <= UNLIMITED:
        return amount
    forms = "a number of bytes, a size such as 64Mi," if kind in IN_BYTES else "a whole number"
    raise ValueError(f"{quoted(value)} is not a value for {kind}; use {forms} or unlimited")


def parse_limit(kind: str, value: object) -> Limit:
    """`soft:hard`, or one amount for both."""
    soft, colon, hard = str(value).partition(":")
    limit = Limit(parse_amount(kind, soft), parse_amount(kind, hard if colon else soft))
    if limit.soft > limit.hard:
        raise ValueError(f"the soft limit of {kind} is above its hard limit; write soft:hard")
    return limit


def collect(pairs: list[tuple[str, object]]) -> dict[str, Limit]:
    limits = {}
    for text, value in pairs:
        kind = parse_type(text)
        if kind in limits:
            raise ValueError(f"{kind} is given twice; keep one")
        limits[kind] = parse_limit(kind, value)
    return limits


def parse(value: object) -> dict[str, Limit]:
    """A table, or Docker's `memlock=unlimited,nofile=1024:65536`."""
    if isinstance(value, dict):
        return collect(list(value.items()))
    items = [item.partition("=") for item in words(value)]
    if any(not equals and kind[0].isdecimal() for kind, equals, _ in items):
        raise ValueError("a comma ends a limit; write numbers without commas, and soft:hard with a colon")
    if not isinstance(value, str) or not all(equals for _, equals, _ in items):
        raise ValueError("write type=limit or type=soft:hard, such as memlock=unlimited,nofile=1024:65536")
    return collect([(kind, limit) for kind, _, limit in items])


def beyond_kernel(limits: dict[str, Limit], nr_open: int) -> str | None:
    """Why setrlimit would fail, which the runtime would report as a bare EPERM."""
    if "nofile" in limits and limits["nofile"].hard > nr_open:
        asked = show(limits["nofile"].hard)
        return f"nofile={asked} is above the kernel's fs.nr_open of {nr_open}; lower it or raise that sysctl"
    return None
