"""The least configuration that would admit the containers that lack some permission."""

import glob
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tomlkit

from agent.errors import NotPermitted, Refusal
from agent.policy import config, rlimits
from agent.policy.config import ALL, Config, Key
from agent.workload import Container

Amendments = dict[Key, tuple[str, ...] | int]
Ask = Callable[[Container, Config], object]  # raises Refusal

# What each table permits, apart from who may use it.
_GRANTS = {"cpu": ["allow"], "devices": ["allow"], "rlimits": ["max"], "tuning": ["allow", "cgroup_keys"]}


class Admission(NamedTuple):
    toml: str  # empty if it would help none
    config: Config  # with that in place
    obstacles: Mapping[str, str]  # by container id, the refusal that would come after its permissions


def file_name(main: str, texts: Iterable[str]) -> str:
    """A new drop-in that is read last."""
    last = max((os.path.basename(name) for name in texts if name != main), default="")
    names = (*(f"zz-admit-{number:02}.toml" for number in range(1, 100)), f"{last}.toml")
    return os.path.join(os.path.dirname(main), "conf.d", next(name for name in names if name > last))


def admit(texts: Mapping[str, str], containers: Sequence[Container], ask: Ask) -> Admission:
    """`containers` are all that the node has, since limiting a table to some namespaces concerns them all."""
    base = config.parse(texts)

    def widened(container: Container, amendments: Amendments, read: Config) -> tuple[Amendments, Config]:
        """Raises the Refusal that no permission lifts."""
        while True:
            try:
                ask(container, read)
                return amendments, read
            except NotPermitted as denied:
                if (wider := amendments | _lifted(denied, container.pod.namespace, read)) == amendments:
                    raise
                amendments, read = wider, config.parse({**texts, "": _render(wider, base)})

    amendments: Amendments = {}
    current, obstacles, settled = base, {}, None
    while amendments != settled:
        settled = amendments
        for container in containers:
            try:
                amendments, current = widened(container, amendments, current)
            except Refusal as refusal:  # a container that could not start anyway earns its pod nothing
                obstacles[container.id] = str(refusal)
    return Admission(_render(amendments, base), current, obstacles)


def _value(read: Config, key: Key) -> Any:
    found: Any = read
    for part in key:
        found = found.get(part) if isinstance(found, Mapping) else getattr(found, part)
    return found


def _lifted(denied: NotPermitted, namespace: str, read: Config) -> Amendments:
    """A list is replaced whole, so it is repeated. The entry is a pod's text, and must not be a pattern."""
    key, table = denied.key, denied.key[0]
    if isinstance(denied.entry, int):
        more: Amendments = {key: denied.entry}
    else:
        more = {key: tuple(dict.fromkeys((*_value(read, key), glob.escape(denied.entry))))}
    # A table that permits nothing yet can be limited without taking anything from anyone.
    unused = table in _GRANTS and not any(_value(read, (table, name)) for name in _GRANTS[table])
    if unused and _value(read, (table, "namespaces")) == ALL:
        more[table, "namespaces"] = (glob.escape(namespace),)
    return more


def _render(amendments: Amendments, base: Config) -> str:
    lines: list[str] = []
    for table in sorted({key[:2] if key[0] not in _GRANTS else key[:1] for key in amendments}):
        own = {key[len(table) :]: value for key, value in amendments.items() if key[: len(table)] == table}
        lines += ["", f"[{tomlkit.key(table).as_string()}]"]
        if table[0] in _GRANTS:
            namespaces: Any = own.get(("namespaces",), _value(base, (*table, "namespaces")))
            if "*" in namespaces:
                lines.append("# For every namespace, as this table is already. A profile can be narrower.")
            elif len(namespaces) > 1:
                lines.append("# Each of this table's namespaces may use all that it permits.")
        for key, value in sorted(own.items()):
            # TOML's integers end at 2**63.
            shown = (
                list(value) if isinstance(value, tuple) else value if value < 2**63 else rlimits.show(value)
            )
            lines.append(f"{'.'.join(key)} = {tomlkit.item(shown).as_string()}")
    return "".join(f"{line}\n" for line in lines[1:])
