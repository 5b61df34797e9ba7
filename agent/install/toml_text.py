"""Changing one key in someone else's TOML, with comments and all else as they were."""

import contextlib
import difflib
import re
import tomllib
from collections.abc import Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array, InlineTable

MARK = " # set by bayplan"


def put(text: str, table: Sequence[str], key: str, value: object) -> str:
    """Sets the key, or with None removes it. Raises ValueError rather than change anything else."""
    expected = inner = tomllib.loads(text)
    for name in table:
        inner = inner.setdefault(name, {})
    if inner.get(key) == value:
        return text
    if value is None:
        del inner[key]
    else:
        inner[key] = value
    # tomlkit can misplace a key among tables that are out of order, so its result is checked.
    for attempt in _in_place, _at_the_end:
        with contextlib.suppress(ValueError, TOMLKitError):
            edited = attempt(text, table, key, value)
            if _pruned(tomllib.loads(edited)) == _pruned(expected):
                return edited
    raise ValueError(f"{key} in {_header(table)} cannot be edited as it is written")


def put_marked(text: str, table: Sequence[str], key: str, value: bool) -> str:
    # Other tables may have this key too, so a unique placeholder value finds the right line.
    text = put(text, table, key, MARK)
    return re.sub(f'"{MARK}"([^\r\n]*)', rf"{str(value).lower()}\1{MARK}", text)


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def _in_place(text: str, table: Sequence[str], key: str, value: object) -> str:
    document = tomlkit.parse(text)
    inner: Any = document
    for depth, name in enumerate(table, 1):
        if name not in inner:
            inline = isinstance(inner, InlineTable)
            inner[name] = tomlkit.inline_table() if inline else tomlkit.table(depth < len(table))
        inner = inner[name]
    if value is None:
        del inner[key]
    elif isinstance(value, list) and value:
        if key not in inner or not inner[key]:
            inner[key] = tomlkit.array().multiline(not isinstance(inner, InlineTable))
        _refill(inner[key], value)
    else:
        inner[key] = value
    return _laid_out_like(text, tomlkit.dumps(document))


def _laid_out_like(original: str, edited: str) -> str:
    """tomlkit shifts the lines around a new key, and further with each edit."""
    old, new = original.splitlines(keepends=True), edited.splitlines(keepends=True)
    matcher = difflib.SequenceMatcher(None, [*map(str.strip, old)], [*map(str.strip, new)], autojunk=False)
    lines: list[str] = []
    for kind, start, end, first, last in matcher.get_opcodes():
        if kind == "equal":
            lines += old[start:end]
        elif added := [line for line in new[first:last] if line.strip()]:
            model = old[start] if kind == "replace" else next(filter(str.strip, reversed(lines)), "")
            if lines and not lines[-1].endswith("\n"):
                lines[-1] += "\n"
            lines += [_indent(model) + line.removeprefix(_indent(added[0])) for line in added]
    return "".join(lines)


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _refill(array: Array, values: list[object]) -> None:
    """Leaves the entries that stay at the front alone, with their comments."""
    while list(array) != values[: len(array)]:
        del array[len(array) - 1]
    for value in values[len(array) :]:
        array.append(value)


def _at_the_end(text: str, table: Sequence[str], key: str, value: object) -> str:
    return f"{text}\n{_header(table)}\n{tomlkit.dumps({key: value})}"


def _header(table: Sequence[str]) -> str:
    return f"[{'.'.join(tomlkit.key(name).as_string() for name in table)}]"


def _pruned(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: kept for key, each in value.items() if (kept := _pruned(each)) != {}}
