"""What a pinned container can ask of the host around its CPUs, as people write it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from agent.errors import quoted
from agent.policy import values
from agent.policy.values import switch

ON, OFF = "on", "off"
ANY = "any"
HOUSEKEEPING = "housekeeping"  # the container's first core takes its interrupts, or its probes and `exec`
ANY_LATENCY = -1

_KILOHERTZ = {"khz": 1, "mhz": 1000, "ghz": 1_000_000}
_MICROSECONDS = {"": 1, "us": 1, "µs": 1, "\u03bcs": 1, "ms": 1000}
# These files hold what bayplan grants, and the shape of the tree.
_OWN_FILES = re.compile(r"cpuset\..*|cgroup\..*|cpu\.max")


class Frequency(NamedTuple):
    """In kHz. Zero leaves that end as it is."""

    least: int = 0
    most: int = 0

    def __str__(self) -> str:
        return "-".join(f"{end / 1000:.10g}MHz" if end else "" for end in self)


class Realtime(NamedTuple):
    policy: str = ""
    priority: int = 0

    def __str__(self) -> str:
        return f"{self.policy}:{self.priority}"


class Tuning(NamedTuple):
    """Every default leaves the host alone."""

    load_balancing: bool = True
    host_processes: bool = True
    interrupts: str = ON
    wake_latency: int | None = None  # microseconds
    governor: str = ""
    frequency: Frequency = Frequency()
    realtime: Realtime = Realtime()
    realtime_budget: int = 0  # percent
    kernel_work: bool = True
    exec_cpus: str = ANY

    @property
    def private(self) -> bool:
        """Without load balancing, a host process on these CPUs would be stuck there. So that implies this."""
        return not (self.load_balancing and self.host_processes)


NONE = Tuning()


def asks(name: str, value: object) -> bool:
    """Whether this is a setting of the host, with a value that changes it."""
    return name in Tuning._fields and value != getattr(NONE, name)


def show_latency(microseconds: int | str) -> str:
    return "any" if microseconds == ANY_LATENCY else f"{microseconds}us"


def _word(value: object) -> str:
    return "".join(str(value).lower().split())


def interrupts(value: object) -> str:
    if _word(value) == HOUSEKEEPING:
        return HOUSEKEEPING
    try:
        return ON if switch(value) else OFF
    except ValueError:
        raise ValueError(f"use on, off or {HOUSEKEEPING}") from None


def wake_latency(value: object) -> int:
    if _word(value) in ("any", "unlimited", "infinity"):
        return ANY_LATENCY
    if match := re.fullmatch("([0-9]{1,6})(us|µs|\u03bcs|ms|)", _word(value)):
        return int(match[1]) * _MICROSECONDS[match[2]]
    raise ValueError("use a time such as 10us or 1ms, 0 for no idle states, or any")


def governor(value: object) -> str:
    if isinstance(value, str) and re.fullmatch("[a-z][a-z0-9_-]{0,30}", word := value.strip().lower()):
        return word
    raise ValueError("use a governor's name, such as performance")


def frequency(value: object) -> Frequency:
    def kilohertz(text: str) -> int:
        if not text:
            return 0
        match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,6})?)([kmg]hz)", text)
        amount = float(match[1]) * _KILOHERTZ[match[2]] if match else 0
        if amount < 1:
            raise ValueError(
                "use a frequency with its unit, or a range such as 2.4GHz-3GHz, 2GHz- or -800MHz"
            )
        return round(amount)

    least, dash, most = _word(value).partition("-")
    found = Frequency(kilohertz(least), kilohertz(most if dash else least))
    if not any(found) or 0 < found.most < found.least:
        raise ValueError("use a rising range, such as 2.4GHz-3GHz")
    return found


def realtime(value: object) -> Realtime:
    if _word(value) in (OFF, "false", "no", "none"):
        return Realtime()
    if match := re.fullmatch("(?:sched_)?(fifo|rr)(?::([0-9]{1,2}))?", _word(value)):
        priority = int(match[2] or 1)
        if priority > 0:
            return Realtime(match[1], priority)
    raise ValueError("use fifo or rr with a priority from 1 to 99, such as fifo:10, or off")


def budget(value: object) -> int:
    if (match := re.fullmatch("([0-9]{1,3})%", _word(value))) and 1 <= int(match[1]) <= 100:
        return int(match[1])
    raise ValueError('use a percentage from "1%" to "100%"')


def cgroup_file(value: object) -> str:
    """As the kernel spells it: in lower case, but for the size in hugetlb.2MB.max."""
    return re.sub(r"(?<=[0-9])[kmg]b\b", lambda unit: unit[0].upper(), values.name(value).lower())


def _cgroup_value(key: str, text: str) -> str:
    if key.endswith((".max", ".high", ".low", ".min")) and text.lower() in values.NO_LIMIT:
        return "max"
    if not key.startswith(("memory.", "hugetlb.")):
        return text
    # To the kernel a bare G is binary. runc takes no unit at all.
    size = values.with_unit(f"{text}i" if text[-1] in "kmgtKMGT" else text)
    return text if size is None else str(size)


def cgroup_keys(value: object) -> dict[str, str]:
    """A table, or `memory.high=1G;memory.swap.max=0`. Values have commas and spaces of their own."""
    if isinstance(value, dict):
        pairs = _flat(value)
    else:
        pairs = [
            (key, text) for key, _, text in (part.partition("=") for part in re.split("[;\n]", str(value)))
        ]
    keys: dict[str, str] = {}
    for typed_key, typed_text in pairs:
        key, text = typed_key.strip().lower(), typed_text.strip()
        if not key and not text:
            continue
        is_file_name = re.fullmatch(r"[a-z]{1,20}(\.[a-z0-9_]{1,30}){1,4}", key)
        if not (is_file_name and text and text.isprintable()):
            raise ValueError("write FILE=VALUE with semicolons between, such as memory.high=1G;pids.max=99")
        if _OWN_FILES.fullmatch(key):
            raise ValueError(f"{key} is for bayplan and the runtime to set; remove it")
        key, text = cgroup_file(key), _cgroup_value(key, text)
        if keys.setdefault(key, text) != text:
            raise ValueError(f"{key} is given twice; keep one")
    return keys


def _flat(table: Mapping[str, object], prefix: str = "") -> list[tuple[str, str]]:
    """To TOML, an unquoted memory.high is a table within a table."""
    pairs = []
    for key, value in table.items():
        if isinstance(value, dict):
            pairs += _flat(value, f"{prefix}{key}.")
        elif type(value) in (str, int):
            pairs.append((prefix + key, str(value)))
        else:
            raise ValueError(f"{quoted(value)} is not a value for {prefix}{key}; use text or a whole number")
    return pairs
