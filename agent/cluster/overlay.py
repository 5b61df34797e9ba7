"""Puts bayplan's CPUs and memory into the kubelet's answers. All other fields stay as they are."""

from collections.abc import Iterable

from agent.gen.rpc import v1 as kubelet
from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.topology import cpulist


def on_pods(pods: Iterable[kubelet.Pod], inventory: Inventory) -> None:
    if inventory.observing:
        return
    holdings = {(it.namespace, it.pod, it.container): it for it in inventory.holdings}
    for pod in pods:
        for container in pod.containers:
            if held := holdings.get((pod.namespace, pod.name, container.name)):
                container.cpus = cpulist.members(cpulist.parse(held.cpus))
                container.memory = [_block(it.kind, it.size, it.zone) for it in held.charges]


def on_allocatable(answer: kubelet.Allocatable, inventory: Inventory) -> None:
    if inventory.observing:
        return
    answer.cpus = cpulist.members(cpulist.parse(inventory.pinnable) | cpulist.parse(inventory.isolated))
    answer.memory = [
        _block(memory.kind, memory.allocatable, zone.id) for zone in inventory.zones for memory in zone.memory
    ]


def _block(kind: str, size: int, node: int) -> kubelet.Block:
    return kubelet.Block(kind, size, kubelet.Place([kubelet.Node(node)]))
