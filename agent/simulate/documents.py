"""From files, folders and standard input to the YAML or JSON documents in them."""

import codecs
import json
import os
import re
import sys
from collections.abc import Iterator

import yaml

from agent.errors import SetupError, quoted
from agent.simulate.fields import Field, Table, Warn

_ENDINGS = (".yaml", ".yml", ".json")
_MAX_DEPTH = 200  # far beyond any schema, and well within Python's stack
# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_INTEGER = re.compile(
    r"[+-]?(?:(?P<octal>0[0-7]{1,30})|0x[0-9a-fA-F]{1,30}|0o[0-7]{1,30}|0|[1-9][0-9_]{0,40})"
)
_FLOAT = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_NOT_SPACE = re.compile(r"\S")
_LAST_COUNTS = "the last one counts, as with kubectl"


def read(path: str, warn: Warn) -> Iterator[Field]:
    """`path` is a file, a folder of them, or "-"."""
    try:
        if path == "-":
            yield from parse(sys.stdin.buffer.read(), "standard input", warn)
            return
        names = [path]
        if os.path.isdir(path):
            listed = (name for name in sorted(os.listdir(path)) if not name.startswith("."))
            names = [os.path.join(path, name) for name in listed if name.lower().endswith(_ENDINGS)]
        for name in names:
            with open(name, "rb") as file:
                yield from parse(file.read(), name, warn)
    except OSError as error:
        raise SetupError(f"{error.filename or path}: {error.strerror}; name a readable manifest") from None


def parse(data: bytes, file: str, warn: Warn) -> list[Field]:
    text = _decode(data, file)
    if not text.lstrip().startswith(("{", "[", "//", "/*")):
        return _yaml(text, file, warn)
    try:
        return _json(text, file, warn)
    except SetupError as error:
        try:
            return _yaml(text, file, warn)  # its flow style starts the same way
        except SetupError as other:
            looks_like_json = re.match(r'[\s\[{]*["/]', text)
            raise (error if looks_like_json else other) from None


def _decode(data: bytes, file: str) -> str:
    encoding = next((name for name, marks in _BYTE_ORDER_MARKS.items() if data.startswith(marks)), "utf-8")
    # Every field that matters is ASCII, so a comment in an old code page does no harm.
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        raise SetupError(f"{file} is not text; save the manifest as UTF-8")
    # Files that were joined with cat keep their marks, and DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).removesuffix("\x1a")


def _syntax_error(text: str, file: str, line: int, problem: str, remedy: str) -> SetupError:
    shown = "".join(text.split("\n")[line - 1 : line])
    no_break_space = text.find("\xa0")
    if "{{" in shown:
        remedy = "render the template first, as with helm template"
    elif shown.startswith("```"):
        remedy = "remove the Markdown fence around the manifest"
    elif shown.lstrip().startswith(("//", "/*")):
        remedy = "remove the comment, which JSON does not allow"
    elif no_break_space >= 0 and _line_at(text, no_break_space) <= line:
        number = _line_at(text, no_break_space)
        remedy = f"check line {number}, which has a no-break space where a plain one may belong"
    elif "\t" in shown and "YAML" in remedy:
        remedy = "indent with spaces, not tabs"
    excerpt = f", in {quoted(shown.strip())}" if shown.strip() else ""
    return SetupError(f"{file}:{line}: {problem}{excerpt}; {remedy}")


def _line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _json(text: str, file: str, warn: Warn) -> list[Field]:
    """Several values may follow each other, as jq prints them."""

    def mapping(pairs: list[tuple[str, object]]) -> dict[str, object]:
        table: dict[str, object] = {}
        for key, value in pairs:
            if key in table:
                warn(f"{file}: the key {quoted(key)} is given twice; {_LAST_COUNTS}")
            table[key] = value
        return table

    decoder = json.JSONDecoder(object_pairs_hook=mapping)
    found, end = [], 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise _syntax_error(text, file, error.lineno, problem, "correct the JSON there") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{file}: {error}; correct the JSON") from None
        found.append(value)
    if len(found) == 1:
        return [Field(found[0], file)]
    return [Field(value, f"{file}, document {number}") for number, value in enumerate(found, 1)]


def _yaml(text: str, file: str, warn: Warn) -> list[Field]:
    try:
        return list(_Builder(text, file, warn).documents())
    except yaml.MarkedYAMLError as error:
        lines = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark] or [1]
        problem = f"{error.problem}"
        if lines[-1] != lines[0]:
            problem += f" {error.context} from line {lines[-1]}"
        raise _syntax_error(text, file, lines[0], problem, "correct the YAML there") from None
    except yaml.YAMLError:  # only the reader's errors have no mark
        control = re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = _line_at(text, control.start()) if control else 1
        raise _syntax_error(text, file, line, "there is a control character", "remove it") from None


class _Builder:
    """Builds values from the parser's events, as kubectl reads them.

    PyYAML's loaders forget lines and repeated keys, and make dates of Kubernetes' strings. Its composer
    keeps lines, but rejects an anchor that is defined again, which YAML allows.
    """

    def __init__(self, text: str, file: str, warn: Warn) -> None:
        self._text, self._file, self._warn = text, file, warn
        # kubectl's parser is a port of libyaml, so that is the one that agrees with it on tabs.
        loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
        self._events: Iterator[yaml.Event] = yaml.parse(text, loader)
        self._anchors: dict[str | None, object] = {}

    def documents(self) -> Iterator[Field]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield Field(self._value(event, 0), self._file, _line(event))

    def _value(self, event: yaml.NodeEvent, depth: int) -> object:
        if depth > _MAX_DEPTH:
            raise self._error(event, "this is nested too deeply", "check the brackets")
        value: object
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} has no anchor", "define it above, or add quotes")
            return self._anchors[event.anchor]
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or event.tag == "tag:yaml.org,2002:str"
            value = event.value if is_text else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        self._anchors[event.anchor] = value
        return value

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _mapping(self, depth: int) -> Table:
        table, own, children = Table(), set(), self._children()
        for event in children:
            key = self._value(event, depth)
            if isinstance(key, dict | list):
                raise self._error(event, "a key is not plain text", "correct the YAML there")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            value = self._value(next(children), depth)
            if key == "<<":
                self._merge(table, value, event)
                continue
            if key in own:
                repeats = f"{quoted(key)} repeats the key of line {table.lines[key]}"
                hint = '; put "---" between documents' if key in ("apiVersion", "kind") else ""
                self._warn(f"{self._file}:{_line(event)}: {repeats}; {_LAST_COUNTS}{hint}")
            own.add(key)
            table[key], table.lines[key] = value, _line(event)
        return table

    def _merge(self, table: Table, bases: object, event: yaml.Event) -> None:
        """Copies the keys that `table` lacks, from a mapping or a list of mappings."""
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, Table):
                raise self._error(event, "only mappings can be merged", "correct the YAML there")
            for key in base:
                if key not in table:
                    table[key], table.lines[key] = base[key], base.lines[key]

    def _error(self, event: yaml.Event, problem: str, remedy: str) -> SetupError:
        return _syntax_error(self._text, self._file, _line(event), problem, remedy)


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 0


def _scalar(text: str) -> object:
    """YAML 1.1, which is what kubectl reads."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if match := _INTEGER.fullmatch(text):
        base = 8 if match["octal"] else 0  # with 0, Python goes by the prefix
        return int(text.replace("_", ""), base)
    return float(text) if _FLOAT.fullmatch(text) else text
