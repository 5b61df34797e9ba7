"""The NICs in a network namespace. sysfs shows only the reader's own namespace, so netlink is asked."""

import ctypes
import logging
import threading
from typing import NamedTuple

import pyroute2

# Longer than the runtime waits: a late answer is asked for again, but a placement far from the NIC stays.
_TIMEOUT_SECONDS = 5.0

log = logging.getLogger(__name__)


class Nic(NamedTuple):
    name: str
    bus: str
    address: str


def read(netns: str) -> list[Nic]:
    """The links that have hardware behind them. Locality is only a preference, so a failure gives none."""
    found: list[list[Nic]] = []

    def work() -> None:
        try:
            found.append(_inside(netns))
        except Exception as error:  # pyroute2's own errors have no common base
            log.warning("cannot list the NICs in %s, so CPUs are placed without them: %s", netns, error)

    # A thread of its own: entering a namespace moves only the caller, and pyroute2 runs its own event loop.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(_TIMEOUT_SECONDS)
    if thread.is_alive():
        log.warning("listing the NICs in %s takes too long, so CPUs are placed without them", netns)
    return found[0] if found else []


def _inside(netns: str) -> list[Nic]:
    with open(netns, "rb") as namespace:
        # Left to find the C library itself, pyroute2 would run ldconfig.
        pyroute2.netns.setns(namespace.fileno(), flags=0, libc=ctypes.CDLL(None, use_errno=True))
    with pyroute2.IPRoute() as route:
        names = ("IFLA_IFNAME", "IFLA_PARENT_DEV_BUS_NAME", "IFLA_PARENT_DEV_NAME")
        links = [[link.get_attr(name) for name in names] for link in route.get_links()]
    return [Nic(*link) for link in links if all(link)]
