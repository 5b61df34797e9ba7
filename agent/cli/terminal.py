"""Printing for people. Text from pods is never markup, nor a terminal's control sequence."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text


class Row(NamedTuple):
    cells: Sequence[str]
    style: str = ""


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(console: Console, line: str, style: str = "") -> None:
    """Wrapping is left to the terminal, so that a line stays one line for grep."""
    encodable = printable(line).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(encodable, style), soft_wrap=True)


def table(console: Console, titles: Sequence[str], rows: Iterable[Row]) -> None:
    """As kubectl prints: no name or CPU list is cut or folded. Columns that are all empty are left out."""
    body = [Row([printable(cell) for cell in row.cells], row.style) for row in rows]
    used = [column for column in range(len(titles)) if any(row.cells[column] for row in body)]
    lines = [Row(titles, "bold"), *body]
    widths = {column: max(cell_len(row.cells[column]) for row in lines) for column in used}
    for cells, style in lines:
        padded = (cells[column] + " " * (width - cell_len(cells[column])) for column, width in widths.items())
        say(console, "  ".join(padded).rstrip(), style)


def facts(console: Console, pairs: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in pairs)
    for name, value in pairs:
        say(console, f"{name:{width}}  {value}")
