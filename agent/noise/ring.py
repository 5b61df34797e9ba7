"""Decodes the pages of the kernel's trace buffer. No I/O.

The trace's text form is not used: a thread's name is printed there as it is, so it could imitate any field.
"""

import re
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

LOST = "lost"  # the name of an event that stands where the kernel has overwritten others

# An entry starts with 5 bits for its type and 27 for the time since the last one. Types 1 to 28 are lengths.
_LONG, _PADDING, _TIME_EXTEND, _TIME_STAMP = 0, 29, 30, 31
_DELTA_BITS = 27
_TYPE_SHIFT, _DELTA_SHIFT = (0, 5) if sys.byteorder == "little" else (_DELTA_BITS, 0)
_MISSED_EVENTS = 1 << 31  # a flag in a page's length
_LENGTH_MASK = (1 << 30) - 1

_FIELD = re.compile(r"field:\s*([^;]*?)(\w+)(\[\w*\])?;\s*offset:(\d+);\s*size:(\d+);")
_NUMBERS = {1: "B", 2: "H", 4: "I", 8: "Q"}
_WORD, _EVENT_ID = struct.Struct("=I"), struct.Struct("=H")


class Event(NamedTuple):
    time: int  # in nanoseconds
    cpu: int
    name: str
    values: Sequence[Any] = ()  # numbers, and texts as bytes


class _Field(NamedTuple):
    offset: int
    size: int
    is_text: bool
    is_elsewhere: bool  # it holds only the place and the length of its text


def _fields(description: str) -> dict[str, _Field]:
    return {
        name: _Field(int(offset), int(size), bool(brackets), "__data_loc" in kind)
        for kind, name, brackets, offset, size in _FIELD.findall(description)
    }


def text(raw: bytes) -> str:
    """A name from the kernel, which may hold any bytes."""
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


class Layout:
    """Some fields of one kind of event, from its `format` file. Raises ValueError if one is not there."""

    def __init__(self, name: str, description: str, wanted: Sequence[str]) -> None:
        fields, number = _fields(description), re.search(r"^ID: (\d+)", description, re.MULTILINE)
        if not number or not fields.keys() >= set(wanted):
            raise ValueError(f"the event {name} has an unknown format")
        self.name, self.id = name, int(number[1])
        in_order = sorted(wanted, key=lambda each: fields[each].offset)
        codes, end = "=", 0
        for offset, size, is_text, _ in (fields[each] for each in in_order):
            codes += f"{offset - end}x" + (f"{size}s" if is_text else _NUMBERS[size])
            end = offset + size
        self._struct = struct.Struct(codes)
        self._places = [in_order.index(each) for each in wanted]
        self._elsewhere = [place for place, each in enumerate(wanted) if fields[each].is_elsewhere]

    def values(self, page: bytes, start: int) -> list[Any]:
        unpacked = self._struct.unpack_from(page, start)
        values = [unpacked[place] for place in self._places]
        for place in self._elsewhere:
            length, offset = divmod(values[place], 1 << 16)
            values[place] = page[start + offset : start + offset + length]
        return values


class Pages:
    """The format of a page, from `events/header_page`. Raises ValueError if that is not understood."""

    def __init__(self, description: str) -> None:
        fields = _fields(description)
        if not fields.keys() >= {"commit", "data"}:
            raise ValueError("its pages have an unknown format")
        self._header = struct.Struct("=Q" + _NUMBERS[fields["commit"].size])
        self._start = fields["data"].offset
        self.size = self._start + fields["data"].size

    def events(self, page: bytes, cpu: int, layouts: Mapping[int, Layout]) -> list[Event]:
        time, commit = self._header.unpack_from(page)
        found = [Event(time, cpu, LOST)] if commit & _MISSED_EVENTS else []
        place, end = self._start, self._start + (commit & _LENGTH_MASK)
        while place < end:
            (header,) = _WORD.unpack_from(page, place)
            kind, delta = header >> _TYPE_SHIFT & 31, header >> _DELTA_SHIFT & (1 << _DELTA_BITS) - 1
            place += 4
            if _LONG < kind < _PADDING:
                start, place = place, place + 4 * kind
            elif kind == _PADDING and not delta:  # the rest of the page is empty
                break
            else:
                (word,) = _WORD.unpack_from(page, place)
                start = place + 4
                place += word if kind in (_LONG, _PADDING) else 4
                if kind in (_TIME_EXTEND, _TIME_STAMP):
                    time = (time if kind == _TIME_EXTEND else 0) + (word << _DELTA_BITS)
            time += delta
            if kind < _PADDING and (layout := layouts.get(_EVENT_ID.unpack_from(page, start)[0])):
                found.append(Event(time, cpu, layout.name, layout.values(page, start)))
        return found
