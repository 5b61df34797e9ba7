"""Lets a container that exists already open more devices, which only cgroup v1 can."""

from agent.cgroups.tree import Tree
from agent.errors import Refusal
from agent.host import attributes
from agent.host.writer import HostWriter
from agent.placement.records import Grant


def allow(tree: Tree, writer: HostWriter, grant: Grant, *, tell_systemd: bool) -> None:
    """`tell_systemd` is for a runtime that has listed its own rules in the unit, where a reload looks."""
    path = tree.file(grant.cgroup, "devices.allow")
    rules = [f"{device.type} {device.major}:{device.minor} {device.access}" for device in grant.devices]
    try:
        if rules and tell_systemd:
            attributes.queue_for_systemd(writer.undo, {path: "\n".join(rules)})
        for rule in rules:
            writer.set_attribute(path, rule)
    except OSError as error:
        raise Refusal(f"cannot write {error.filename}: {error.strerror}; allow the device above it") from None
