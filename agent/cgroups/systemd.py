"""Unit properties. At every reload systemd rewrites cgroup files from them, undoing direct writes."""

import os
from typing import NamedTuple

from agent import files
from agent.cgroups import paths

_INFINITY = 2**64 - 1
_TIMEOUT = 30
_BUS = "/run/dbus/system_bus_socket"
_PRIVATE = "/run/systemd/private"  # for root, on hosts without a bus


class Property(NamedTuple):
    unit: str
    name: str
    signature: str
    value: int


def property_for(path: str, text: str) -> Property | None:
    """What makes systemd keep `text` in a cgroup file. None if systemd leaves that file alone."""
    folder, name = os.path.split(path)
    if (unit := paths.unit(folder)) is None:
        return None
    if name in ("cpu.max", "cpu.cfs_quota_us"):
        quota, _, period = text.partition(" ")
        if quota in ("max", "-1"):
            return Property(unit, "CPUQuotaPerSecUSec", "t", _INFINITY)
        period = period or files.read(f"{folder}/cpu.cfs_period_us") or "100000"
        return Property(unit, "CPUQuotaPerSecUSec", "t", int(quota) * 1_000_000 // int(period))
    return None


def set_property(wanted: Property) -> None:
    """Until the next reboot. Blocks while systemd is busy, as in a reload. Raises OSError."""
    from jeepney import DBusAddress, HeaderFields, MessageType, Parser, message_bus, new_method_call
    from jeepney.io.blocking import prep_socket

    manager = DBusAddress("/org/freedesktop/systemd1", "org.freedesktop.systemd1")
    body = (wanted.unit, True, [(wanted.name, (wanted.signature, wanted.value))])
    call = new_method_call(
        manager.with_interface("org.freedesktop.systemd1.Manager"), "SetUnitProperties", "sba(sv)", body
    )
    on_bus = os.path.exists(_BUS)
    try:
        connection = prep_socket(_BUS if on_bus else _PRIVATE, timeout=_TIMEOUT)
    except ValueError as error:  # jeepney's AuthenticationError
        raise OSError(f"systemd does not let bayplan in: {error}") from None
    with connection:
        connection.settimeout(_TIMEOUT)
        connection.sendall((message_bus.Hello().serialise(1) if on_bus else b"") + call.serialise(2))
        parser = Parser()
        while data := connection.recv(65536):
            for reply in parser.feed(data):
                if reply.header.fields.get(HeaderFields.reply_serial) != 2:
                    continue
                if reply.header.message_type is MessageType.error:
                    raise OSError(f"systemd refuses {wanted.name} for {wanted.unit}: {reply.body}")
                return
    raise OSError("systemd hung up")
