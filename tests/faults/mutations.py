"""Seeded mutations of good input, and a measure of work that no other load can upset."""

import contextlib
import math
import sys
import types

# What has broken other parsers.
TOKENS = [
    *"\0\n\t ,:;=-/.*&!|>%@`'\"\\#?[]{}",
    *("..", "//", "/../", "--", "-1", "0", "00", "0x", "0b1", "0o7", "1e999", "nan", "1_0"),
    *"\u00b2\u0663\u0130\u017f\u212a\u2028\ufeff\x85\x7f",  # odd digits, letters with odd cases, odd spaces
    *("9" * 20, "9" * 5000, str(2**31), str(2**32), str(2**63), str(2**64)),
    *("&a ", "*a", "<<: ", "!!python/object ", "--- ", "%YAML 1.1\n", "%TAG ! ", "? ", "- "),
    *('"\\ud800"', '"\\U00110000"', '"\\UFFFFFFFF"', '"\\x00"', "%s", "{0}", "/container.", "/pod"),
    *("!<%ff> ", "|9\n"),
]
OCTETS = [
    b"\0",
    b"\x80",
    b"\xff",
    b"\x7f",
    b"\x80" * 11,
    b"\xff" * 4,
    b"\xff" * 9 + b"\x01",
    b"\0\0\0\1",
    b"\x0a\x7f",
]


def mutated(chance, good):
    """Text or bytes, after a few insertions, cuts and repeats."""
    for _ in range(chance.choice([1, 1, 2, 3, 6])):
        start = chance.randint(0, len(good))
        end = min(start + chance.choice([0, 0, 1, 1, 4, len(good)]), len(good))
        if isinstance(good, bytes):
            new = chance.choice([*OCTETS, *(chance.randbytes(size) for size in (1, 1, 1, 1, 2, 8))])
        else:
            new = chance.choice(TOKENS)
        good = good[:start] + chance.choice([new, new, new, good[:0], good[start:end] * 3]) + good[end:]
    return good


class TooMuchWork(BaseException):
    pass


@contextlib.contextmanager
def counted_calls(most=math.inf):
    """Of functions, in Python or in C."""
    count = types.SimpleNamespace(calls=0)

    def note(_frame, event, _argument):
        count.calls += event.endswith("call")
        if count.calls > most:
            raise TooMuchWork

    sys.setprofile(note)
    try:
        yield count
    finally:
        sys.setprofile(None)
