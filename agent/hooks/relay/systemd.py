"""What passes between the relay and systemd: its readiness, and the descriptors that outlive it."""

import _socket
import posix
import sys

from agent.hooks.relay import sockets

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_FIRST_DESCRIPTOR = 3


class Systemd:
    def __init__(self, log: "Callable[[str], None]") -> None:
        address = posix.environ.get(b"NOTIFY_SOCKET", b"")
        if address.startswith(b"@"):  # in the abstract namespace
            address = b"\0" + address[1:]
        self._address, self._log = address, log
        self.present = bool(address)

    def stored(self) -> dict[str, list[int]]:
        """What earlier relays have left, by name."""
        found: dict[str, list[int]] = {}
        names = posix.environ.get(b"LISTEN_FDNAMES", b"").decode(errors="replace")
        if names and posix.environ.get(b"LISTEN_PID") == b"%d" % posix.getpid():
            for descriptor, name in enumerate(names.split(":"), _FIRST_DESCRIPTOR):
                found.setdefault(name, []).append(descriptor)
        return found

    def ready(self) -> None:
        self._notify("READY=1")

    def store(self, name: str, *descriptors: int) -> None:
        self._notify(f"FDSTORE=1\nFDNAME={name}", descriptors)

    def drop(self, name: str) -> None:
        self._notify(f"FDSTOREREMOVE=1\nFDNAME={name}")

    def _notify(self, message: str, descriptors: tuple[int, ...] = ()) -> None:
        if not self.present:
            return
        rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
        ancillary = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)] if rights else []
        try:
            connection = sockets.connect(self._address, _socket.SOCK_DGRAM)
            try:
                # systemd's queue can be full while the node boots.
                connection.settimeout(1.0)
                connection.sendmsg([message.encode()], ancillary)
            finally:
                connection.close()
        except OSError as error:
            self._log(f"cannot tell systemd {message.split()[0]} ({error}); check the unit's NotifyAccess")
