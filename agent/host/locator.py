"""Answers the policy's questions about where this host's devices are."""

import os
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from agent import files
from agent.host import cdi
from agent.topology import locality
from agent.topology.costs import Site
from agent.workload import DeviceNode


class HostLocator:
    def __init__(self, root: str) -> None:
        self._root = root
        self._is_nic: dict[str, bool] = {}  # by PCI address

    def site(self, device: DeviceNode) -> Site | None:
        return locality.of_device(self._root, *device)

    def function(self, address: str) -> Site | None:
        return locality.of_function(self._root, address)

    def gpus(self, names: Collection[str]) -> Mapping[str, Site]:
        return locality.of_gpus(self._root, names)

    def cdi_nodes(self, names: Collection[str]) -> Mapping[str, Mapping[str, str]]:
        return cdi.nodes(self._root, names)

    def nics(self, netns: str) -> tuple[Site, ...]:
        # Most nodes never move a NIC into a pod, and so never pay for importing pyroute2.
        if not any(locality.is_in_other_netns(self._root, address) for address in self._nic_addresses()):
            return ()
        if _is_the_hosts(netns):
            return ()
        from agent.host import nics

        return tuple(filter(None, (locality.on_bus(self._root, *nic) for nic in nics.read(netns))))

    def paths(self, pattern: str) -> list[str]:
        """What a shell would expand it to, with numbers in their order."""
        found = [""]
        for part in pattern.split("/")[1:]:
            found = [
                f"{folder}/{name}"
                for folder in found
                for name in files.names(os.path.join(self._root, folder[1:]))
                if fnmatchcase(name, part)
            ]
        return sorted(found, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(12), path))

    def _nic_addresses(self) -> list[str]:
        addresses = locality.pci_functions(self._root)
        for address in addresses:
            if address not in self._is_nic:
                self._is_nic[address] = locality.is_nic(self._root, address)
        return [address for address in addresses if self._is_nic[address]]


def _is_the_hosts(netns: str) -> bool:
    """A runtime may give a pod on the host's network a path too. The host's NICs are not that pod's."""
    try:
        return os.path.samefile(netns, "/proc/self/ns/net")
    except (OSError, ValueError):
        return False
