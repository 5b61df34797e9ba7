"""Reads what NVIDIA's driver says of its GPUs. On Grace and POWER9, their memory is NUMA nodes."""

import os
import re
from collections.abc import Iterator

from agent import files
from agent.topology.cpulist import Mask
from agent.topology.machine import Gpu

FOLDER = "proc/driver/nvidia/gpus"
# On Grace a GPU has one node for itself and the next seven for MIG instances. The driver names the first.
_MOST_NODES = 8


def installed(root: str) -> Iterator[Gpu]:
    """Without their nodes, in the order of NVIDIA's indexes: by PCI address, which the minors need not be."""
    folder = os.path.join(root, FOLDER)
    for address in sorted(files.names(folder), key=len):  # a domain may have more than four digits
        yield _described(folder, address, 0)


def read(root: str, candidates: Mask) -> tuple[Gpu, ...]:
    """Those with nodes among the `candidates`, which have no CPUs and which no other driver provides."""
    folder = os.path.join(root, FOLDER)
    firsts = {}
    for address in files.names(folder) if candidates else ():
        named = _field(files.read(f"{folder}/{address}/numa_status") or "", "Node", "[0-9]{1,4}")
        if named and candidates >> int(named) & 1:
            firsts[int(named)] = address
    found = []
    for first, address in sorted(firsts.items()):
        own = 1 << first
        for node in range(first + 1, first + _MOST_NODES):
            if node in firsts or not candidates >> node & 1:
                break
            own |= 1 << node
        found.append(_described(folder, address, own))
    return tuple(found)


def _described(folder: str, address: str, nodes: Mask) -> Gpu:
    information = files.read(f"{folder}/{address}/information") or ""
    minor = _field(information, "Device Minor", "[0-9]{1,4}")
    return Gpu(address, nodes, int(minor) if minor else None, _field(information, "GPU UUID", r"\S+"))


def _field(text: str, name: str, pattern: str) -> str:
    match = re.search(rf"^{name}:[ \t]*({pattern})\s*$", text, re.MULTILINE)
    return match[1] if match else ""
