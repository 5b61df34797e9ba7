"""Device pools and plugins' pools as Kubernetes' extended resources: their names, and requests for them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from agent.errors import Refusal, quoted
from agent.policy import devices, plugins, profiles
from agent.policy.config import Config, Profile
from agent.policy.plugins import PluginRequests
from agent.policy.settings import SUFFIX, Setting

_DEVICE_POOLS, _PLUGINS = f"device-pools{SUFFIX}/", f"plugins{SUFFIX}/"
_ORIGIN = "its resource request"


class Asked(NamedTuple):
    """How many devices one container requests."""

    device_pools: Mapping[str, int] = {}
    plugins: Mapping[str, Mapping[str, int]] = {}

    @property
    def by_name(self) -> dict[str, int]:
        found = {of_device_pool(pool): count for pool, count in self.device_pools.items()}
        for plugin, counts in self.plugins.items():
            found |= {of_plugin(plugin, pool): count for pool, count in counts.items()}
        return found


def of_device_pool(pool: str) -> str:
    return _DEVICE_POOLS + pool


def of_plugin(plugin: str, pool: str) -> str:
    return f"{_PLUGINS}{plugin}.{pool}"


def is_ours(name: str) -> bool:
    return name.startswith((_DEVICE_POOLS, _PLUGINS))


def is_valid(name: str) -> bool:
    """By Kubernetes' rule, which not every pool's name meets."""
    return bool(re.fullmatch(r"[^/]+/[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?", name))


def are_offered(config: Config) -> bool:
    return bool(config.device_pools or config.plugins)


def parse(amounts: Mapping[str, str]) -> Asked:
    """Raises Refusal."""
    device_pools: dict[str, int] = {}
    by_plugin: dict[str, dict[str, int]] = {}
    for name, amount in sorted(amounts.items()):
        if name.startswith(_DEVICE_POOLS):
            device_pools[name.removeprefix(_DEVICE_POOLS)] = _count(name, amount, devices.MOST)
        elif match := re.fullmatch(rf"{re.escape(_PLUGINS)}({plugins.NAME})\.({plugins.NAME})", name):
            by_plugin.setdefault(match[1], {})[match[2]] = _count(name, amount, plugins.MOST)
        else:
            known = f"{of_device_pool('POOL')} or {of_plugin('PLUGIN', 'POOL')}"
            raise Refusal(f"resource {quoted(name)} is unknown; use {known}")
    return Asked(device_pools, by_plugin)


def _count(name: str, amount: str, most: int) -> int:
    """The API server stores a whole number below 1,000 as plain digits."""
    if not (re.fullmatch("[0-9]{1,3}", amount) and 1 <= int(amount) <= most):
        raise Refusal(f"it requests {quoted(amount)} of resource {quoted(name)}; request from 1 to {most}")
    return int(amount)


def with_device_pools(
    chosen: Setting | None, asked: Asked, profile: Profile, namespace: str, config: Config
) -> Setting | None:
    """Adds to what an annotation or the profile has `chosen`. Raises NotPermitted."""
    if not asked.device_pools:
        return chosen
    given = profile.settings.get("device_pools", {})
    for pool, count in asked.device_pools.items():
        if pool in config.device_pools and count > given.get(pool, 0):
            patterns = config.device_pools[pool].namespaces
            profiles.check_namespace(f"device pool {pool}", namespace, patterns, f"device_pools.{pool}")
    if not chosen:
        return Setting(asked.device_pools, _ORIGIN, container_scoped=True)
    return Setting(_larger(chosen.value, asked.device_pools), f"{chosen.origin} or {_ORIGIN}", True)


def with_plugins(
    chosen: PluginRequests, asked: Asked, profile: Profile, namespace: str, config: Config
) -> PluginRequests:
    """As `with_device_pools`."""
    merged = dict(chosen)
    for name, counts in asked.plugins.items():
        given = profile.settings.get("plugins", {}).get(name, {})
        if name in config.plugins and _larger(given, counts) != given:
            patterns = config.plugins[name].namespaces
            profiles.check_namespace(f"plugin {name}", namespace, patterns, f"plugins.{name}")
        merged[name] = _larger(chosen.get(name, {}), counts)
    return merged


def _larger(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """A pod that asks in two ways means the same devices."""
    return {**first, **{pool: max(count, first.get(pool, 0)) for pool, count in second.items()}}
