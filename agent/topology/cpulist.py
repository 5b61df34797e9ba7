"""Sets of CPUs or NUMA nodes: bit masks inside, the kernel's list format ("0-3,8") outside."""

import functools
import re
from collections.abc import Iterable

Mask = int

# Twice the kernel's largest NR_CPUS. Without a bound, "0-99999999999" would be a mask of gigabytes.
HIGHEST = 16383

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def parse(text: str) -> Mask:
    """Raises ValueError for anything but a list. An empty list is the empty set."""
    # Every event brings the same few lists. A long one may come from a pod, and is not worth its memory.
    return _parse_short(text) if len(text) <= 1024 else _parse(text)


def _parse(text: str) -> Mask:
    mask = 0
    for part in text.split(",") if text.strip() else ():
        match = _RANGE.fullmatch(part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last <= HIGHEST:
            raise ValueError(f'write a list of rising ranges up to {HIGHEST}, such as "0-3,8"')
        mask |= (2 << last) - (1 << first)  # the bits from first to last
    return mask


_parse_short = functools.lru_cache(maxsize=64)(_parse)


@functools.lru_cache(maxsize=64)
def render(mask: Mask) -> str:
    runs = re.finditer("1+", bin(mask)[:1:-1])  # lowest bit first, without the "0b"
    return ",".join(str(r.start()) if len(r[0]) == 1 else f"{r.start()}-{r.end() - 1}" for r in runs)


def parse_hex(text: str) -> Mask:
    """The kernel's other format: words of 32 bits, with commas between. Raises ValueError."""
    return int("".join(word.strip().zfill(8) for word in text.split(",")), 16)


def render_hex(mask: Mask) -> str:
    """With no leading zero words, since the kernel refuses more words than it has CPUs for."""
    shifts = range(0, max(mask.bit_length(), 1), 32)
    return ",".join(f"{mask >> shift & 0xFFFFFFFF:08x}" for shift in reversed(shifts))


def hex_like(text: str, mask: Mask) -> str:
    """The kernel pads a mask to its number of CPUs, and a value must read back as it was written."""
    words = text.count(",") + 1
    padding = 1 << (32 * words)  # a bit above all words, which the slice cuts off again
    return render_hex(mask | padding)[-len(text) :]


def without(mask: Mask, banned: Mask, fallback: Mask, usable: Mask) -> Mask:
    """The `fallback`, if nothing `usable` would be left."""
    left = mask & ~banned
    return left if left & usable else fallback


def named(noun: str, mask: Mask) -> str:
    """For messages: "CPU 3", or "nodes 0-1"."""
    return f"{noun if mask.bit_count() == 1 else noun + 's'} {render(mask) or 'unknown'}"


def members(mask: Mask) -> list[int]:
    if mask.bit_count() == 1:  # as most sets of nodes are
        return [mask.bit_length() - 1]
    found = []
    while mask:
        highest = mask.bit_length() - 1
        found.append(highest)
        mask ^= 1 << highest
    found.reverse()
    return found


def lowest(mask: Mask) -> int:
    return (mask & -mask).bit_length() - 1


def of(numbers: Iterable[int]) -> Mask:
    mask = 0
    for number in numbers:
        mask |= 1 << number
    return mask


def union(masks: Iterable[Mask]) -> Mask:
    result = 0
    for mask in masks:
        result |= mask
    return result
