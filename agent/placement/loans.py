"""What the checkpoint holds about plugins."""

from collections.abc import Mapping
from typing import NamedTuple

from agent.policy.devices import Device
from agent.policy.plugins import Mount
from agent.policy.request import Member
from agent.topology.costs import Site


class Allocation(NamedTuple):
    """One plugin's part in a grant. Its device nodes and rlimits have joined the request's too."""

    plugin: str
    devices: tuple[str, ...] = ()  # by the plugin's ids
    nodes: tuple[str, ...] = ()
    rlimits: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}
    mounts: tuple[Mount, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [label(self.plugin, device) for device in self.devices] or [self.plugin]


class Loan(NamedTuple):
    """Written before a plugin is asked to allocate, and kept until it has confirmed the release.

    So a loan without a grant is a release that is owed, whichever way the grant went or failed to come.
    """

    plugin: str
    id: str
    name: str
    namespace: str
    pod: str
    uid: str
    devices: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.plugin}/{self.id}"


class Standing(NamedTuple):
    """What is wrong with a plugin. It is on record so that the next agent need not wait to find out."""

    boot: str = ""
    fault: str = ""  # why it failed its last check
    slow: bool = False  # it has done so by using up its time
    unwell: tuple[str, ...] = ()  # a sentence for each of its first few unhealthy devices
    # For one that passes its checks, and yet lets containers wait in vain:
    stalls: int = 0
    until: float = 0
    culprit: str = ""  # the uid of the pod, while it has been one and the same


def label(plugin: str, device: str) -> str:
    return f"{plugin}/{device}"


def member(plugin: str, device: str, site: Site | None = None) -> Member:
    """It has a name where a pool's own member has a device node."""
    name = label(plugin, device)
    return Member(Device(name, "", 0, 0), site._replace(name=name) if site else Site(name), plugin)


def devices_of(plugin: str, members: tuple[Member, ...]) -> tuple[str, ...]:
    return tuple(each.device.path.partition("/")[2] for each in members if each.plugin == plugin)
