"""Finds in sysfs where a device is attached. None stands for one that is on no PCI bus, such as /dev/fuse."""

import os
import re
from collections.abc import Collection

from agent import files
from agent.topology import gpus
from agent.topology.costs import UNKNOWN_NODE, Site
from agent.topology.machine import NVIDIA_MAJOR

_PCI = "sys/bus/pci/devices"
_ROOT_COMPLEX = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")
_FUNCTION = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NETWORK_CLASS = "0x02"


def of_device(root: str, path: str, kind: str, major: int, minor: int) -> Site | None:
    """By its numbers, since a container may know the node under any name."""
    folder = _resolved(root, f"sys/dev/{'block' if kind == 'b' else 'char'}/{major}:{minor}")
    if site := _site(root, path, folder):
        return site
    # A VFIO group is a virtual device that is named after the IOMMU group of its functions.
    if group := re.search(r"/vfio/(?:noiommu-)?(\d+)$", folder or path):
        members = f"sys/kernel/iommu_groups/{group[1]}/devices"
        found = (on_bus(root, path, "pci", address) for address in files.names(os.path.join(root, members)))
        # A group may include the bridge above the function.
        return max(filter(None, found), key=lambda site: len(site.path), default=None)
    if (kind, major) == ("c", NVIDIA_MAJOR):  # this driver keeps its device nodes out of sysfs
        for gpu in gpus.installed(root):
            if gpu.minor == minor:
                return on_bus(root, path, "pci", gpu.address)
    return None


def of_gpus(root: str, names: Collection[str]) -> dict[str, Site]:
    """NVIDIA's GPUs with these indexes or UUIDs. Each is named after its node, as `device_links` names it."""
    found = {}
    for index, gpu in enumerate(gpus.installed(root) if names else ()):
        node = gpu.address if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
        for name in filter(None, (str(index), gpu.uuid)):
            if name in names and (site := on_bus(root, node, "pci", gpu.address)):
                found[name] = site
    return found


def of_function(root: str, address: str) -> Site | None:
    return on_bus(root, f"PCI device {address}", "pci", address) if _FUNCTION.fullmatch(address) else None


def on_bus(root: str, name: str, bus: str, address: str) -> Site | None:
    return _site(root, name, _resolved(root, f"sys/bus/{bus}/devices/{address}"))


def pci_functions(root: str) -> list[str]:
    return files.names(os.path.join(root, _PCI))


def is_nic(root: str, address: str) -> bool:
    return (files.read(os.path.join(root, _PCI, address, "class")) or "").startswith(_NETWORK_CLASS)


def is_in_other_netns(root: str, address: str) -> bool:
    """Whether a NIC is in another network namespace. sysfs then keeps its net/ but shows nothing in it."""
    folder = os.path.join(root, _PCI, address)
    places = [f"{folder}/net"]
    if not os.path.isdir(places[0]):
        places = [f"{folder}/{name}/net" for name in files.names(folder) if name.startswith("virtio")]
    return any(os.path.isdir(place) and not files.names(place) for place in places)


def _resolved(root: str, link: str) -> str:
    """The folder that a link of sysfs points at, relative to the root. Empty if there is no such link."""
    try:
        target = os.readlink(os.path.join(root, link))
    except (OSError, ValueError):
        return ""
    return os.path.normpath(os.path.join(os.path.dirname(link), target))


def _site(root: str, name: str, folder: str) -> Site | None:
    parts = folder.split("/")
    hops = [i for i, part in enumerate(parts) if _ROOT_COMPLEX.fullmatch(part) or _FUNCTION.fullmatch(part)]
    if not hops:
        return None
    path = tuple(parts[i] for i in hops)
    # Firmware often gives a node to a bridge and -1 to what is behind it.
    for i in reversed(hops):
        text = files.read(os.path.join(root, *parts[: i + 1], "numa_node")) or ""
        if re.fullmatch("[0-9]{1,5}", text):
            return Site(name, int(text), path)
    return Site(name, UNKNOWN_NODE, path)
