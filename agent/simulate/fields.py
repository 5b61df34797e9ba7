"""A value in a manifest that knows its place, so that every error can name it."""

import difflib
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from agent.errors import SetupError, quoted

Warn = Callable[[str], None]


class Table(dict[str, object]):
    """A YAML mapping, with the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class Field(NamedTuple):
    """As in Kubernetes, a null is the same as a field that is left out."""

    value: object
    file: str
    line: int = 0  # JSON's parser does not tell
    path: str = ""

    @property
    def place(self) -> str:
        where = f"{self.file}:{self.line}" if self.line else self.file
        return f"{where}: {self.path}" if self.path else where

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.place} {problem}" if self.path else f"{self.place}: this {problem}")

    def wrong(self, remedy: str) -> SetupError:
        if self.value is None:
            return self.error(f"is missing; {remedy}")
        if isinstance(self.value, dict):
            shown = "a mapping"
        elif isinstance(self.value, list):
            shown = "a list"
        else:
            shown = quoted(self.value)
        return self.error(f"cannot be {shown}; {remedy}")

    def get(self, *keys: str) -> "Field":
        field = self
        for key in keys:
            table = field._table()
            line = table.lines.get(key, field.line) if isinstance(table, Table) else field.line
            path = f"{field.path}.{key if key.isprintable() else quoted(key)}".removeprefix(".")
            field = Field(table.get(key), field.file, line, path)
        return field

    def entries(self) -> dict[str, "Field"]:
        return {key: self.get(key) for key in self._table()}

    def items(self) -> list["Field"]:
        if self.value is None:
            return []
        if not isinstance(self.value, list):
            raise self.wrong('write a list, with "- " before each item')
        fields = []
        for number, item in enumerate(self.value):
            line = min(item.lines.values(), default=self.line) if isinstance(item, Table) else self.line
            fields.append(Field(item, self.file, line, f"{self.path}[{number}]"))
        return fields

    def text(self, default: str = "") -> str:
        if isinstance(self.value, int | float):
            raise self.error("is not text to Kubernetes, but a number or a boolean; put it in quotes")
        if not isinstance(self.value, str | None):
            raise self.wrong("write text, in quotes")
        # JSON can spell half of a surrogate pair, which has no encoding.
        return (self.value or default).encode(errors="replace").decode()

    def name(self) -> str:
        name = self.text()
        if not re.fullmatch("[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", name):
            raise self.wrong("give a name of a-z and 0-9, with dashes only between them")
        return name

    def count(self, default: int) -> int:
        if self.value is None:
            return default
        if isinstance(self.value, bool) or not isinstance(self.value, int | float):
            raise self.wrong("use a whole number, without quotes")
        if self.value < 0 or self.value % 1:
            raise self.wrong("use a whole number of 0 or more")
        return int(self.value)

    def flag(self) -> bool:
        if not isinstance(self.value, bool | None):
            raise self.wrong("use true or false, without quotes")
        return bool(self.value)

    def check_keys(self, read: Collection[str], **misplaced: str) -> None:
        """Rejects what looks like a typo of a key in `read`, and the keys that belong elsewhere.

        Other keys pass, because each release of Kubernetes adds some.
        """
        spellings = {key.lower(): key for key in read}
        for key in self._table():
            if not key.isascii():
                raise self.get(key).error("is not a known field; type it again with plain letters and spaces")
            if key in misplaced:
                raise self.get(key).error(f"is in the wrong place; put it under {misplaced[key]}")
            if key not in read and (close := difflib.get_close_matches(key.lower(), spellings, 1, 0.87)):
                raise self.get(key).error(f"is not a known field; did you mean {spellings[close[0]]}?")

    def _table(self) -> dict[str, object]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.wrong('write a mapping, with "key: value" on each line')
        return self.value
