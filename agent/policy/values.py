"""Parsers for single values, shared by the configuration and the annotations.

Each takes what a person wrote, and returns its meaning or raises ValueError with the remedy.
"""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from agent.topology import cpulist
from agent.topology.cpulist import Mask

Parser = Callable[[object], object]


def listed(words: Iterable[str], last: str = "or") -> str:
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def choice(*options: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if isinstance(value, str) and (word := value.strip().lower()) in options:
            return word
        raise ValueError(f"use {listed(options)}")

    return parse


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("on", "true", "off", "false"):
        return word in ("on", "true")
    raise ValueError("use on or off, or true or false")


def name(value: object) -> str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise ValueError("give a name")


def at_least(minimum: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if type(value) is int and value >= minimum:
            return value
        raise ValueError(f"use a whole number of {minimum} or more, without quotes")

    return parse


def seconds(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1e9:
        return float(value)
    raise ValueError("use a number of seconds above zero, without quotes")


def path(value: object) -> str:
    if isinstance(value, str) and value.startswith("/") and value.isprintable():
        return os.path.normpath("/" + value.lstrip("/"))
    raise ValueError('use an absolute path, such as "/var/lib/bayplan"')


def cpus(value: object) -> Mask:
    if isinstance(value, list):
        return cpulist.parse(",".join(map(str, value)))
    if not isinstance(value, str):  # a bare 2 could mean CPU 2, or two CPUs
        raise ValueError('name the CPUs in quotes, such as "0-1"')
    return cpulist.parse(value)


def size(value: object) -> int:
    """Binary units only: 64M is 64,000,000 to Kubernetes and 64 MiB to systemd."""
    if match := re.fullmatch(r"([0-9]{1,15})\s*([kmgt])ib?|0", str(value).strip().lower()):
        return int(match[1]) << 10 * " kmgt".index(match[2]) if match[1] else 0
    raise ValueError('use a size in Ki, Mi, Gi or Ti, such as "512Mi"')


def words(value: object) -> list[str]:
    """The items of a list, or of a text with commas."""
    items = value if isinstance(value, list) else str(value).split(",")
    return [word for item in items if (word := str(item).strip())]


def each(item: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        if not isinstance(value, list):
            raise ValueError('use a list, such as ["a", "b"]')
        return tuple(map(item, value))

    return parse


def matches(text: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)
