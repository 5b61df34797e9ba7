"""Finds the smallest drop-in that admits the containers that lack a permission."""

import glob
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import tomlkit

from agent import config_files
from agent.errors import NotPermitted, Refusal
from agent.policy import config, rlimits
from agent.policy.config import ALL, Config, Key
from agent.workload import Container

Additions = dict[Key, tuple[str, ...] | int]
Resolve = Callable[[Container, Config], object]  # raises Refusal

# The keys with which each table permits something. Its `namespaces` says who may use that.
_PERMISSION_KEYS = {
    "cpu": ["allow"],
    "devices": ["allow"],
    "rlimits": ["max"],
    "tuning": ["allow", "cgroup_keys"],
}


class Admission(NamedTuple):
    toml: str  # empty if it would help none
    config: Config  # with that in place
    obstacles: Mapping[str, str]  # by container id, the refusal that would come after its permissions


def file_name(main: str, texts: Iterable[str]) -> str:
    """A new drop-in that is read last."""
    last = max((os.path.basename(name) for name in texts if name != main), default="")
    names = (*(f"zz-admit-{number:02}.toml" for number in range(1, 100)), f"{last}.toml")
    return os.path.join(config_files.drop_ins(main), next(name for name in names if name > last))


def admit(texts: Mapping[str, str], containers: Sequence[Container], resolve: Resolve) -> Admission:
    """`containers` are all on the node, since limiting a table to some namespaces concerns them all."""
    base = config.parse(texts)

    def permit(container: Container, additions: Additions, current: Config) -> tuple[Additions, Config]:
        """Adds permissions until the container is admitted. Raises a Refusal that no permission removes."""
        while True:
            try:
                resolve(container, current)
                return additions, current
            except NotPermitted as denied:
                wider = additions | _additions_for(denied, container.pod.namespace, current)
                if wider == additions:
                    raise
                additions = wider
                current = config.parse({**texts, "": _render(additions, base)})

    additions: Additions = {}
    current, obstacles, previous = base, {}, None
    # An addition that limits a table's namespaces can refuse a container that was admitted before.
    while additions != previous:
        previous = additions
        for container in containers:
            try:
                additions, current = permit(container, additions, current)
            except Refusal as refusal:  # nothing is added for a container that could not start anyway
                obstacles[container.id] = str(refusal)
    return Admission(_render(additions, base), current, obstacles)


def _value(current: Config, key: Key) -> Any:
    found: Any = current
    for part in key:
        found = found.get(part) if isinstance(found, Mapping) else getattr(found, part)
    return found


def _additions_for(denied: NotPermitted, namespace: str, current: Config) -> Additions:
    """A list is replaced whole, so it is repeated. The entry is a pod's text, and must not be a pattern."""
    key, table = denied.key, denied.key[0]
    if isinstance(denied.entry, int):
        more: Additions = {key: denied.entry}
    else:
        more = {key: tuple(dict.fromkeys((*_value(current, key), glob.escape(denied.entry))))}
    # A table that permits nothing yet can be limited without taking anything from anyone.
    unused = table in _PERMISSION_KEYS and not any(
        _value(current, (table, name)) for name in _PERMISSION_KEYS[table]
    )
    if unused and _value(current, (table, "namespaces")) == ALL:
        more[table, "namespaces"] = (glob.escape(namespace),)
    return more


def _render(additions: Additions, base: Config) -> str:
    lines: list[str] = []
    for table in sorted({key[:2] if key[0] not in _PERMISSION_KEYS else key[:1] for key in additions}):
        own = {key[len(table) :]: value for key, value in additions.items() if key[: len(table)] == table}
        lines += ["", f"[{tomlkit.key(table).as_string()}]"]
        if table[0] in _PERMISSION_KEYS:
            namespaces: Any = own.get(("namespaces",), _value(base, (*table, "namespaces")))
            if "*" in namespaces:
                lines.append("# For every namespace, as this table is already. A profile can be narrower.")
            elif len(namespaces) > 1:
                lines.append("# Each of this table's namespaces may use all that it permits.")
        for key, value in sorted(own.items()):
            lines.append(f"{'.'.join(key)} = {_as_toml(value)}")
    return "".join(f"{line}\n" for line in lines[1:])


def _as_toml(value: tuple[str, ...] | int) -> str:
    if isinstance(value, tuple):
        return tomlkit.item(list(value)).as_string()
    # TOML's integers end at 2**63.
    return tomlkit.item(value if value < 2**63 else rlimits.show(value)).as_string()
