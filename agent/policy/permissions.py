"""Whatever reaches beyond the pod's own CPU request needs leave, unless its profile gives it anyway."""

from collections.abc import Mapping

from agent.errors import NotPermitted
from agent.policy import peer_keys, profiles, settings, tuning
from agent.policy.config import Config, Profile
from agent.policy.settings import Setting
from agent.policy.values import matches


def check(asked: Mapping[str, Setting], profile: Profile, namespace: str, config: Config) -> None:
    def needs(table: str, entry: str, origin: str, key: str = "allow") -> None:
        section = getattr(config, table)
        if not matches(entry, getattr(section, key)):
            message = f'{origin} is not allowed on this node; add "{entry}" to {table}.{key}'
            raise NotPermitted(message, (table, key), entry)
        profiles.check_namespace(origin, namespace, section.namespaces, table)

    for name, (value, origin, _) in asked.items():
        if value == (given := profile.settings.get(name)):
            continue
        if name == "cpus" and value not in (settings.EXCLUSIVE, settings.SHARED):
            needs("cpu", settings.ISOLATED if value == peer_keys.PREFER_ISOLATED else value, origin)
        elif name == "plus_shared" and value:
            needs("cpu", settings.PLUS_SHARED, origin)
        elif name == "device_pools":
            for pool in value.keys() & config.device_pools.keys():
                namespaces = config.device_pools[pool].namespaces
                profiles.check_namespace(f"device pool {pool}", namespace, namespaces, f"device_pools.{pool}")
        elif tuning.asks(name, value):
            needs("tuning", tuning.spelt(name), origin)
            if name == "realtime" and value.priority > (most := config.tuning.max_priority):
                raise NotPermitted(
                    f"{origin} is above this node's priority of {most}; ask for less or raise "
                    "tuning.max_priority",
                    ("tuning", "max_priority"),
                    value.priority,
                )
        elif name == "cgroup":
            for key, _ in value.items() - (given or {}).items():
                needs("tuning", key, origin, "cgroup_keys")
        elif name in ("rlimits", "devices") and value:
            profiles.check_namespace(origin, namespace, getattr(config, name).namespaces, name)
