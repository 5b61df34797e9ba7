"""Parsers for single values, shared by the configuration and the annotations.

Each takes what a person wrote, and returns its meaning or raises ValueError with the remedy.
A parser with parameters is a `partial`, from which the chart's schema reads them.
"""

import posixpath
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import partial

from agent.topology import cpulist
from agent.topology.cpulist import Mask

Parser = Callable[[object], object]

NO_LIMIT = ("unlimited", "infinity", "inf", "max", "-1")

_ON = ("on", "true", "yes", "enable", "enabled", "1")
_OFF = ("off", "false", "no", "disable", "disabled", "0")
_BINARY_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def listed(words: Iterable[str], last: str = "or") -> str:
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def choice(*options: str) -> Callable[[object], str]:
    return partial(parse_choice, options)


def parse_choice(options: tuple[str, ...], value: object) -> str:
    if isinstance(value, str) and (word := "-".join(value.lower().replace("_", " ").split())) in options:
        return word
    raise ValueError(f"use {listed(options)}")


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in _ON or word in _OFF:
        return word in _ON
    raise ValueError("use on or off, or true or false")


def name(value: object) -> str:
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise ValueError("give a name")


def as_configured(name: str, known: Iterable[str]) -> str:
    """The name of a profile or a pool, in the letter case that the configuration gives it."""
    return next((each for each in known if each.lower() == name.lower()), name)


def lower_name(value: object) -> str:
    """A pattern for namespaces or runtime handlers. Those have no capitals, so it needs none."""
    word = name(value).lower()
    if len(word.replace(",", " ").split()) > 1:
        raise ValueError('give each name its own quotes, such as ["a", "b"]')
    return word


def at_least(minimum: int) -> Callable[[object], int]:
    return partial(parse_whole_number, minimum)


def parse_whole_number(minimum: int, value: object) -> int:
    if re.fullmatch("[0-9]{1,18}", word := str(value).strip()) and int(word) >= minimum:
        return int(word)
    raise ValueError(f"use a whole number of {minimum} or more")


def seconds(value: object) -> float:
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(ms|s|min|m|h|)", str(value).strip().lower()):
        value = float(match[1]) * {"ms": 0.001, "min": 60, "m": 60, "h": 3600}.get(match[2], 1)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= 1e9:
        return float(value)
    raise ValueError('use a number of seconds above zero, or a time such as "2min"')


def path(value: object) -> str:
    if isinstance(value, str) and (text := value.strip()).startswith("/") and text.isprintable():
        return posixpath.normpath("/" + text.lstrip("/"))
    raise ValueError('use an absolute path, such as "/var/lib/bayplan"')


def cpus(value: object) -> Mask:
    """As in systemd, spaces separate too."""
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    if not isinstance(text, str):
        raise ValueError('a bare number could be a CPU or a count; name the CPUs in quotes, such as "0-1"')
    ranges = "-".join(part.strip() for part in text.replace("\u2013", "-").split("-"))
    return cpulist.parse(",".join(ranges.replace(",", " ").split()))


def with_unit(value: object) -> int | None:
    """The bytes in a size that has a unit. Binary units only: 64M means one thing to each program."""
    match = re.fullmatch(
        r"([0-9]{1,15})(?:\.([0-9]{1,2}))?\s*(?:b|([kmgt])(i?)b?)", str(value).strip().lower()
    )
    if not match:
        return None
    if match[3] and not match[4]:
        number = match[1] + (f".{match[2]}" if match[2] else "")
        raise ValueError(
            f"{match[3].upper()} is a power of 1000 to Kubernetes and of 1024 to systemd; "
            f"use a binary unit, such as {number}{match[3].upper()}i"
        )
    decimals = match[2] or ""
    unit = _BINARY_UNITS[match[3]] if match[3] else 1
    return int(match[1] + decimals) * unit // int(10 ** len(decimals))


def size(value: object) -> int:
    amount = 0 if str(value).strip() == "0" else with_unit(value)
    if amount is None:
        raise ValueError('use a size in Ki, Mi, Gi or Ti, such as "512Mi"')
    return amount


def words(value: object) -> list[str]:
    """The items of a list, or of a text with commas or several lines."""
    items = value if isinstance(value, list) else ",".join(str(value).splitlines()).split(",")
    return [word for item in items if (word := str(item).strip())]


def each(item: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    return partial(parse_list, item)


def parse_list(item: Callable[[object], str], value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError('use a list, such as ["a", "b"]')
    return tuple(map(item, value))


def matches(text: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)
