"""Checks which user and unit serve a plugin's socket.

SO_PEERCRED names whoever called listen(), which under socket activation is systemd. With SO_PASSCRED the
kernel names the process that wrote each message instead, and an HTTP/2 server writes first.
"""

import pwd
import re
import socket
import struct
from typing import NamedTuple

from agent import files
from agent.plugins.errors import Fault
from agent.policy.plugins import Plugin

_UCRED = struct.Struct("iII")
_SETTINGS = 4  # the type of frame, in the fourth byte, that a server must start with


class Peer(NamedTuple):
    uid: int
    unit: str  # empty unless it is a service of the system


def peek(connection: socket.socket) -> Peer:
    """For a readable socket on which SO_PASSCRED was set before it connected. It consumes nothing."""
    start, ancillary, _, _ = connection.recvmsg(4, socket.CMSG_SPACE(_UCRED.size), socket.MSG_PEEK)
    if not start:
        raise ConnectionResetError(0, "it hung up")
    if len(start) == 4 and start[3] != _SETTINGS:
        raise Fault("does not speak gRPC")
    pid, uid, _ = _UCRED.unpack(next(data for _, kind, data in ancillary if kind == socket.SCM_CREDENTIALS))
    if (cgroups := files.read(f"/proc/{pid}/cgroup")) is None and pid:
        raise ConnectionResetError(0, "its process has ended")
    return Peer(uid, unit_of(cgroups or ""))


def unit_of(cgroups: str) -> str:
    """The first cgroup below the slices. Any deeper one may have been named by a user or a container."""
    for hierarchy in "[0-9]+:name=systemd", "0:":
        if line := re.search(f"^{hierarchy}:(.*)$", cgroups, re.MULTILINE):
            unit = next((part for part in line[1].split("/")[1:] if not part.endswith(".slice")), "")
            return unit if unit.endswith(".service") else ""
    return ""


def check(peer: Peer, name: str, rules: Plugin) -> None:
    if rules.user and peer.uid != _uid(rules.user):
        raise Fault(f"is served by user {peer.uid}, but plugins.{name}.user is {rules.user}")
    unit = rules.unit or ("" if rules.user else f"bayplan-plugin-{name}.service")
    if unit and peer.unit != unit:
        raise Fault(
            f"is served by user {peer.uid} in {peer.unit or 'no service'}, not by {unit} "
            f"(plugins.{name}.unit and plugins.{name}.user say who may)"
        )


def _uid(user: str) -> int | None:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return None
