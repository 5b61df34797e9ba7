"""NRI's default validator, with which a runtime creates no container while a required plugin is away."""

import re
from typing import NamedTuple

from agent.errors import SetupError
from agent.hooks.relay.session import NAME
from agent.install.runtimes import Table

TABLE = "default_validator"
# Not one of bayplan's own keys: it exempts a pod from every required plugin.
EXEMPTION = "tolerate-missing-nri-plugins.noderesource.dev"


class Keys(NamedTuple):
    enable: str
    plugins: str
    exemption: str
    since: str


CONTAINERD = Keys("enable", "required_plugins", "tolerate_missing_plugins_annotation", "containerd 2.2")
CRIO = Keys(
    "nri_enable_default_validator",
    "nri_validator_required_plugins",
    "nri_validator_tolerate_missing_plugins_annotation",
    "CRI-O 1.34",
)


def others(table: Table, keys: Keys) -> list[str]:
    """The required plugins other than bayplan, which may be named with its index."""
    return [name for name in table.get(keys.plugins, ()) if not re.fullmatch(rf"(\d\d-)?{NAME}", name)]


def lists_bayplan(table: Table, keys: Keys) -> bool:
    return len(others(table, keys)) != len(table.get(keys.plugins, ()))


def requires(table: Table, keys: Keys) -> bool:
    return bool(table.get(keys.enable)) and lists_bayplan(table, keys)


def check_present(table: Table, keys: Keys) -> None:
    """`table` is from the runtime's dump of its configuration, which lists every key that it has."""
    if keys.enable not in table:
        raise SetupError(
            f"this runtime cannot require a plugin; upgrade to {keys.since} or later, or in place of "
            "--required use --door nri,wrapper, where the wrapper serves whatever the relay misses"
        )


def requiring(table: Table, keys: Keys) -> Table:
    """The keys to set. The operator's other plugins and own exemption stay."""
    rejections = [key for key, value in table.items() if "reject" in key and value]
    side_effects = rejections + others(table, keys)
    if side_effects and not table.get(keys.enable):
        raise SetupError(
            f"--required would turn on the runtime's {TABLE}, and with it {', '.join(side_effects)}; "
            f"take those out, or set {keys.enable} = true there yourself"
        )
    listed = list(table.get(keys.plugins, ()))
    wanted = {
        keys.enable: True,
        keys.plugins: listed if lists_bayplan(table, keys) else [*listed, NAME],
        keys.exemption: table.get(keys.exemption) or EXEMPTION,
    }
    return {key: value for key, value in wanted.items() if table.get(key) != value}


def exemption(table: Table, keys: Keys) -> str:
    return str(table.get(keys.exemption) or EXEMPTION)
