"""The configuration as flat keys, each with its value as written and the place that has set it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from agent.policy import config, toml_spelling
from agent.policy.config import Key


class Entry(NamedTuple):
    value: Any
    source: str


def merged(tables: Iterable[tuple[str, Mapping[str, Any]]]) -> dict[Key, Entry]:
    """Each table comes with its source. A later one overrides an earlier one, as a later file does."""
    found: dict[Key, Entry] = {}
    with_keys: set[Key] = set()
    for source, table in tables:
        for key, value, parser in config.entries(source, table):
            if parser or not value:  # an empty table can mean something, as `match = {}` does
                found[key] = Entry(value, source)
            with_keys.update(key[:length] for length in range(len(key)))
    return {key: entry for key, entry in found.items() if key not in with_keys}


def of_files(texts: Mapping[str, str]) -> dict[Key, Entry]:
    names: dict[Key, str] = {}
    return merged(
        (file, toml_spelling.load(file, text, config.SCHEMA, names)) for file, text in texts.items()
    )


def defaults() -> Iterator[tuple[Key, Any]]:
    """Of the tables that always exist. An empty default means that there is none."""
    for name, table in config.Config()._asdict().items():
        for key, value in table._asdict().items() if isinstance(table, tuple) else ():  # type: ignore[attr-defined]
            if key in config.SCHEMA[name] and (value or value is False):
                yield (name, key), value


def dotted(key: Key) -> str:
    return ".".join(part if re.fullmatch("[A-Za-z0-9_-]+", part) else as_toml(part) for part in key)


def as_toml(value: object) -> str:
    """On one line. JSON has the same strings, numbers and switches."""
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{dotted((name,))} = {as_toml(each)}" for name, each in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)
