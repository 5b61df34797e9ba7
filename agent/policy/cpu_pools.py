"""Named pools: their table in the configuration, and what `cpu_pool` means for a container's other settings.

A pool's CPUs serve all its members. So its host settings are those of the profiles that name it, and are no
part of any member's request.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from agent.errors import Refusal, counted, quoted
from agent.policy import settings, tuning, values
from agent.policy.settings import Setting
from agent.policy.tuning import Tuning
from agent.problem import Reason, Unmet
from agent.topology import cpulist
from agent.topology.cpulist import Mask

TABLE = "cpu_pools"
SCHEMA: dict[str, values.Parser] = {
    "cpus": values.cpus,
    "min": values.at_least(0),
    "max": values.at_least(1),
    "namespaces": values.each(values.lower_name),
}

_NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,62}"  # it becomes a file's name, a variable and a metric's label
_NEEDS_PARTITION = "it needs a partition, which only one container can have"
_STARVES = "a real-time thread would starve the other members"
_NO_CORE = "a member has no core of its own to keep for that"
_NOT_FOR_POOLS = {
    "load_balancing": _NEEDS_PARTITION,
    "host_processes": _NEEDS_PARTITION,
    "realtime": _STARVES,
    "realtime_budget": _STARVES,
    "exec_cpus": _NO_CORE,
}

Settings = Mapping[str, Any]  # of a profile
Fault = tuple[tuple[str, ...], str]  # a key, and what is wrong with it


class CpuPool(NamedTuple):
    cpus: Mask = 0  # a fixed set; if empty, it follows its members' requests
    min: int = 0
    max: int = 0  # zero: no limit
    namespaces: tuple[str, ...] = ("*",)
    tuning: Tuning = tuning.NONE  # not a key: from the profiles that name it

    @property
    def least(self) -> int:
        """How many CPUs it has without any member."""
        return self.cpus.bit_count() or self.min

    @property
    def most(self) -> int:
        """Zero: no limit."""
        return self.cpus.bit_count() or self.max


# The configuration


def build(tables: Mapping[str, Settings], profiles: Mapping[str, Settings]) -> dict[str, CpuPool]:
    pools = {}
    for name, table in tables.items():
        given = {key: value for _, key, value in _host_settings(profiles, name) if not _obstacle(key, value)}
        pools[name] = CpuPool(**table, tuning=Tuning(**given))
    return pools


def _host_settings(profiles: Mapping[str, Settings], pool: str) -> Iterator[tuple[str, str, Any]]:
    """Profile, setting and value. Those of a profile that pins are for its pinned containers."""
    for name, given in profiles.items():
        if given.get("cpu_pool") == pool and given.get("cpus", settings.SHARED) == settings.SHARED:
            yield from ((name, key, value) for key, value in given.items() if tuning.asks(key, value))


def _obstacle(name: str, value: object) -> str:
    """Why no pool can have this host setting. Empty if one can."""
    return _NO_CORE if value == tuning.HOUSEKEEPING else _NOT_FOR_POOLS.get(name, "")


def incomplete(pools: Mapping[str, CpuPool], profiles: Mapping[str, Settings]) -> Iterator[Fault]:
    """What is wrong on any machine."""
    for name, given in profiles.items():
        if "cpu_pool" in given and given["cpu_pool"] not in pools:
            wanted = given["cpu_pool"]
            yield ("profiles", name, "cpu_pool"), f"there is no pool {quoted(wanted)}; {_remedy(pools)}"
    earlier: dict[str, Mask] = {}
    for name, pool in pools.items():
        if not re.fullmatch(_NAME, name):
            yield (TABLE, name), "name it with up to 63 letters, digits, dots, hyphens and underscores"
        if not pool.cpus:
            yield (TABLE, name, "cpus"), "it is empty; name some CPUs, or use min and max"
        for key in ("min", "max") if pool.cpus else ():
            yield (TABLE, name, key), f"the pool has fixed CPUs; remove {key} or cpus"
        if 0 < pool.max < pool.min:
            yield (TABLE, name, "min"), f"it is above max = {pool.max}; lower it, or raise max"
        for other, cpus in earlier.items():
            if common := cpus & pool.cpus:
                overlap = f"{TABLE}.{other}.cpus has {cpulist.named('CPU', common)} too"
                yield (TABLE, name, "cpus"), f"{overlap}; give each CPU to one pool"
        earlier[name] = pool.cpus
        yield from _wrong_host_settings(profiles, name)


def _remedy(pools: Mapping[str, CpuPool]) -> str:
    """For a name that none of them has."""
    return f"use {values.listed(pools)}" if pools else f"add it to [{TABLE}]"


def _wrong_host_settings(profiles: Mapping[str, Settings], pool: str) -> Iterator[Fault]:
    first: dict[str, tuple[str, object]] = {}
    for profile, name, value in _host_settings(profiles, pool):
        other, theirs = first.setdefault(name, (profile, value))
        if why := _obstacle(name, value):
            remedy = 'remove it, or pin with cpus = "exclusive"'
            yield ("profiles", profile, name), f"pool {pool} cannot have that, as {why}; {remedy}"
        elif theirs != value:
            conflict = f"profiles.{other}.{name} gives pool {pool} another value"
            yield ("profiles", profile, name), f"{conflict}; make them equal, or use two pools"


def impossible(
    pools: Mapping[str, CpuPool], present: Mask, unusable: Mapping[str, Mask], min_shared: int
) -> Iterator[Fault]:
    """What is wrong on this machine. `unusable` has the CPUs that no pool may have, by what takes them."""
    usable = present & ~cpulist.union(unusable.values())
    spare = usable.bit_count() - min_shared
    for name, pool in pools.items():
        if absent := pool.cpus & ~present:
            has = f"this machine has CPUs {cpulist.render(present)}"
            yield (
                (TABLE, name, "cpus"),
                f"there is no CPU {cpulist.render(absent)}, as {has}; choose among those",
            )
        for owner, cpus in unusable.items():
            if common := pool.cpus & cpus:
                overlap = f"{owner} has {cpulist.named('CPU', common)}"
                yield (TABLE, name, "cpus"), f"{overlap}; choose among {cpulist.render(usable) or 'others'}"
        if pool.least > max(spare, 0):
            yield (
                (TABLE, name, "cpus" if pool.cpus else "min"),
                f"it needs {counted(pool.least, 'CPU')}, but cpu.min_shared = {min_shared}, the reserved "
                f"CPUs and the pools before it leave {max(spare, 0)}; make it smaller",
            )
        if pool.max > present.bit_count():
            yield (TABLE, name, "max"), f"this machine has {counted(present.bit_count(), 'CPU')}; lower it"
        spare -= pool.least


# A container's settings


def join(chosen: dict[str, Setting], pools: Mapping[str, CpuPool]) -> list[Unmet]:
    """Brings the other settings into line with `cpu_pool`, and says what that costs. Raises Refusal."""
    pool = chosen["cpu_pool"]
    cpus = chosen.setdefault("cpus", pool._replace(value=settings.SHARED))
    if cpus.value in (settings.RESERVED, settings.UNTOUCHED):  # if neither overrides the other, they clash
        if cpus.overrides(pool):
            del chosen["cpu_pool"]
            return []
        if pool.overrides(cpus):
            cpus = chosen["cpus"] = pool._replace(value=settings.SHARED)
    if pool.value not in pools:
        lacks = f"names pool {quoted(pool.value)}, which this node lacks"
        raise Refusal(f"{pool.origin} {lacks}; {_remedy(pools)}")
    if cpus.value == settings.SHARED:
        for name in [name for name, setting in chosen.items() if tuning.asks(name, setting.value)]:
            _check_host_setting(name, chosen.pop(name), pool.value, pools[pool.value].tuning)
    return _drop_locality(chosen, pool)


def _check_host_setting(name: str, setting: Setting, pool: str, of_pool: Tuning) -> None:
    if setting.value == getattr(of_pool, name):
        return
    if why := _obstacle(name, setting.value):
        remedy = "drop it, or ask for cpus.bayplan: exclusive"
    else:
        why, remedy = "it would change the CPUs of all members", "put it in a profile that names the pool"
    raise Refusal(
        f"{settings.public_name(name)} ({setting.origin}) is not possible in pool {pool}, as {why}; {remedy}"
    )


def _drop_locality(chosen: dict[str, Setting], pool: Setting) -> list[Unmet]:
    """A pod is refused for the two together only if it asks for both in bayplan's own words."""
    locality = chosen.get("locality")
    if not locality or locality.value == settings.MACHINE or (locality.is_own_key and pool.is_own_key):
        return []
    del chosen["locality"]
    if not locality.is_own_key:
        return []
    message = f"{locality.origin} was skipped, since {pool.origin} puts it in pool {pool.value}"
    return [Unmet(Reason.SETTING_SKIPPED, message, "remove the annotation")]
