"""The plugin that comes with bayplan: pools of licences, or of SR-IOV functions. See docs/plugins.md."""

import os
import re
from collections.abc import Iterator
from typing import Any

from agent import files
from agent.kit import Plugin, Refuse, serve, v1

_SOURCES = ("count", "ids", "functions_of")
_DRIVER = "vfio-pci"


class Counted(Plugin):
    def configure(self, config: dict[str, Any], setup: v1.Setup) -> None:
        for name, pool in config.items():
            if why := _config_error(pool):
                raise Refuse(f"plugins.{setup.name}.config.{name} {why}")
        self._pools, self._root = config, setup.host_root
        self._held = {device for allocation in setup.allocations for device in allocation.devices}

    def list_devices(self) -> v1.Inventory:
        return v1.Inventory([device for name in self._pools for device in self._devices(name)])

    def allocate(self, allocation: v1.Allocation) -> v1.Changes:
        changes = v1.Changes()
        given: dict[str, list[str]] = {}
        known = {device.id: device for device in self.list_devices().devices}
        for name in allocation.devices:
            if (device := known.get(name)) is None or device.fault:
                raise Refuse(f"device {name} has just gone or failed")
            if variable := self._pools[device.pool].get("variable"):
                given.setdefault(variable, []).append(name)
            if device.pci_address:
                changes.device_nodes += ["/dev/vfio/vfio", f"/dev/vfio/{self._link(name, 'iommu_group')}"]
        changes.variables = {variable: ",".join(names) for variable, names in given.items()}
        return changes

    def _devices(self, name: str) -> Iterator[v1.Device]:
        pool = self._pools[name]
        yield from (v1.Device(each, name) for each in pool.get("ids", ()))
        if "count" in pool:
            yield from self._numbered(name, pool["count"])
        for parent in pool.get("functions_of", ()):
            if ":" not in parent:  # an interface
                parent = os.path.basename(os.path.realpath(f"{self._root}/sys/class/net/{parent}/device"))
            entries = files.names(self._folder(parent))
            for address in sorted(self._link(parent, each) for each in entries if each.startswith("virtfn")):
                yield v1.Device(address, name, self._fault(parent, address), address)

    def _numbered(self, pool: str, count: int) -> Iterator[v1.Device]:
        """After the count is lowered, a free one is withheld for each that is in use beyond the count."""
        names = [f"{pool}-{number}" for number in range(count)]
        beyond = sorted(
            it for it in self._held.difference(names) if re.fullmatch(f"{re.escape(pool)}-[0-9]+", it)
        )
        withheld = dict(zip((it for it in reversed(names) if it not in self._held), beyond, strict=False))
        for name in names:
            fault = f"{withheld[name]}, which is beyond the count, is in use" if name in withheld else ""
            yield v1.Device(name, pool, fault)

    def _fault(self, parent: str, address: str) -> str:
        if (driver := self._link(address, "driver")) != _DRIVER:
            return f"it is bound to {driver or 'no driver'}, not to {_DRIVER}"
        if not (group := self._link(address, "iommu_group")):
            return "it has no IOMMU group"
        # Whoever opens a group has all of its functions.
        for other in files.names(f"{self._folder(address)}/iommu_group/devices"):
            if other != address and self._link(other, "driver") == _DRIVER:
                return f"it shares IOMMU group {group} with {other}"
        ports = f"{self._folder(parent)}/net"
        states = [files.read(f"{ports}/{port}/operstate") for port in files.names(ports)]
        return f"the link of {parent} is down" if set(states) == {"down"} else ""

    def _folder(self, address: str) -> str:
        return os.path.join(self._root, "sys/bus/pci/devices", address)

    def _link(self, address: str, name: str) -> str:
        try:
            return os.path.basename(os.readlink(f"{self._folder(address)}/{name}"))
        except OSError:
            return ""


def _config_error(pool: object) -> str:
    if not isinstance(pool, dict) or len(pool.keys() & _SOURCES) != 1:
        return "must be a table with one of count, ids and functions_of"
    if unknown := sorted(pool.keys() - {*_SOURCES, "variable"}):
        return f"has the unknown key {unknown[0]}"
    if type(count := pool.get("count", 0)) is not int or not 0 <= count <= 1024:
        return "needs a count from 0 to 1024"
    names = pool.get("ids", pool.get("functions_of", []))
    if not isinstance(names, list) or not all(isinstance(n, str) for n in (*names, pool.get("variable", ""))):
        return "needs its ids or functions_of as a list, and every name in quotes"
    return ""


if __name__ == "__main__":
    serve(Counted())
