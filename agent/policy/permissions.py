"""Checks annotations against the configuration. What a pod's profile gives it anyway needs no permission."""

from collections.abc import Mapping
from typing import assert_never

from agent.errors import NotPermitted
from agent.policy import peer_keys, profiles, settings
from agent.policy.config import Config, Profile
from agent.policy.settings import Permission, Setting
from agent.policy.values import matches

# Other projects' annotations that only choose between exclusive and shared CPUs. They have no row.
_CHOICES_OF_POOL = (settings.OPT_IN, peer_keys.NOT_RESERVED)


def check(asked: Mapping[str, Setting], profile: Profile, namespace: str, config: Config) -> None:
    """Raises NotPermitted, which says what the configuration lacks."""
    for name, setting in asked.items():
        if name in _CHOICES_OF_POOL or setting.value == settings.TABLE[name].default:
            continue
        if setting.value != profile.settings.get(name):
            _check_one(name, setting, profile, namespace, config)


def _check_one(name: str, setting: Setting, profile: Profile, namespace: str, config: Config) -> None:
    value, origin = setting.value, setting.origin

    def require(table: str, key: str, entry: str) -> None:
        section = getattr(config, table)
        if not matches(entry, getattr(section, key)):
            message = f'{origin} is not allowed on this node; add "{entry}" to {table}.{key}'
            raise NotPermitted(message, (table, key), entry)
        profiles.check_namespace(origin, namespace, section.namespaces, table)

    match permission := settings.TABLE[name].permission:
        case Permission.OWN_REQUEST:
            pass
        case Permission.TUNING_ALLOW:
            require("tuning", "allow", settings.public_name(name))
            if name == "realtime":
                _check_priority(setting, config.tuning.max_priority)
        case Permission.CPU_ALLOW:
            require("cpu", "allow", settings.public_name(name))
        case Permission.CPU_POOL:
            if value not in (settings.EXCLUSIVE, settings.SHARED):
                require("cpu", "allow", settings.ISOLATED if value == settings.PREFER_ISOLATED else value)
        case Permission.NAMED_POOL:  # `resolve` refuses one that the node lacks
            if named := config.cpu_pools.get(value):
                profiles.check_namespace(f"pool {value}", namespace, named.namespaces, f"cpu_pools.{value}")
        case Permission.CGROUP_KEYS:
            from_profile = profile.settings.get(name, {})
            for file, text in value.items():
                if text != from_profile.get(file):
                    require("tuning", "cgroup_keys", file)
        case Permission.OWN_TABLE:  # `resolve` checks each entry, as it merges them with the profile's
            profiles.check_namespace(origin, namespace, getattr(config, name).namespaces, name)
        case Permission.DEVICE_POOLS:
            for pool in sorted(value.keys() & config.device_pools.keys()):
                namespaces = config.device_pools[pool].namespaces
                profiles.check_namespace(f"device pool {pool}", namespace, namespaces, f"device_pools.{pool}")
        case Permission.PLUGINS:  # `resolve` checks each, as it merges them with the profile's
            pass
        case _:
            assert_never(permission)


def _check_priority(realtime: Setting, highest: int) -> None:
    if realtime.value.priority > highest:
        raise NotPermitted(
            f"{realtime.origin} is above this node's priority of {highest}; ask for less or raise "
            "tuning.max_priority",
            ("tuning", "max_priority"),
            realtime.value.priority,
        )
