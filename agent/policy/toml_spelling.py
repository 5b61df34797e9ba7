"""TOML as people type it: other letter case in keys, tables and True, and hyphens for underscores."""

import re
import tomllib
from typing import Any

from agent.errors import SetupError, quoted

ANY_NAME = "*"  # in a schema, stands for the names that the operator chooses

Key = tuple[str, ...]


def load(file: str, text: str, schema: dict[str, Any], chosen: dict[Key, str]) -> dict[str, Any]:
    """With the keys as the schema spells them. `chosen` collects the operator's names over all files."""

    def normalized(table: dict[str, Any], rules: dict[str, Any], at: Key) -> dict[str, Any]:
        result: dict[str, Any] = {}
        typed: dict[Key, str] = {}
        for name, value in table.items():
            plain = name.strip().lower().replace("-", "_").removeprefix("rlimit_")
            if plain in rules:
                key, first = plain, typed.setdefault((plain,), name)
            else:
                key, first = name, chosen.setdefault((*at, name.lower()), name)
            if first != name:
                both = " and ".join(".".join((*at, each)) for each in (first, name))
                raise SetupError(f"{file}: {both} differ only in letter case or spelling; keep one")
            rule = rules.get(key) or rules.get(ANY_NAME)
            nested = isinstance(rule, dict) and isinstance(value, dict)
            result[key] = normalized(value, rule, (*at, key)) if rule and nested else value
        return result

    return normalized(_parse(file, text), schema, ())


def _parse(file: str, text: str) -> dict[str, Any]:
    lines = text.removeprefix("\ufeff").split("\n")
    while True:
        try:
            return tomllib.loads("\n".join(lines))
        except (ValueError, RecursionError) as error:
            place = re.search(r"line (\d+), column (\d+)", str(error))
            row, column = (int(place[1]) - 1, int(place[2]) - 1) if place else (-1, 0)
            line = lines[row]
            word = re.compile(r"(?:true|false)\b", re.IGNORECASE).match(line, column)
            if not word or word[0].islower():
                raise SetupError(
                    f"{file}: {error}, in {quoted(line.strip())}; correct the TOML there{_cause(line)}"
                ) from None
            lines[row] = line[:column] + word[0].lower() + line[word.end() :]


def _cause(line: str) -> str:
    if re.search("[\u2018\u2019\u201c-\u201e]", line):
        return ": use straight quotes"
    if odd := re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return f": it has the invisible character U+{ord(odd[0]):04X}"
    if re.fullmatch(r"[^=]+=\s*(?!(?:true|false|[0-9]+)\s*$)[^\s\"'{][^\"']*", line):
        return ": text, sizes and CPU lists go in quotes"
    return ""
