"""Memory nodes for a set of CPUs, with the limits of pinned containers charged to the nodes they use."""

from collections.abc import Iterable, Mapping

from agent.placement.ledger import Placement
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class FreeMemory:
    def __init__(self, machine: Machine, others: Iterable[Placement], needs: Mapping[str, int]) -> None:
        self._machine = machine
        self.free: dict[str, dict[int, int]] = {}
        for kind in needs:
            free = {node.id: node.memory.get(kind, 0) for node in machine.nodes.values() if node.memory}
            # No choice of nodes helps with a kind that none of them has; that is the kubelet's to refuse.
            if any(free.values()):
                self.free[kind] = free
        self.needs = {kind: needs[kind] for kind in self.free}
        for placement in others:
            for kind, free in self.free.items():
                for node, amount in placement.charges.get(kind, {}).items():
                    if node in free:
                        free[node] = max(free[node] - amount, 0)

    def home(self, nodes: Mask) -> list[int]:
        """The nodes themselves, or for one that has no memory the nearest that has."""
        with_memory = self._machine.memory_nodes
        own = cpulist.members(nodes & with_memory)
        for node in cpulist.members(nodes & ~with_memory):
            distances = self._machine.nodes[node].distances
            own.append(min(cpulist.members(with_memory), key=lambda n: (distances[n], n not in own)))
        return list(dict.fromkeys(own))

    def widened(self, nodes: Mask) -> list[int]:
        """The home nodes, and then the nearest that help until the need is met or none is left."""
        chosen = self.home(nodes)
        for kind, need in self.needs.items():
            free = self.free[kind]
            need -= sum(free[node] for node in chosen)
            if need > 0:
                rows = [self._machine.nodes[node].distances for node in cpulist.members(nodes)]
                others = (node for node in free if node not in chosen)
                for node in sorted(others, key=lambda n: (min(row[n] for row in rows), -free[n])):
                    # Limits are ceilings, so if they cannot all be met, every node is better than a refusal.
                    if need > 0 and (free[node] or sum(free.values()) < self.needs[kind]):
                        chosen.append(node)
                        need -= free[node]
        return chosen

    def bind(self, nodes: Mask) -> tuple[Mask, dict[str, dict[int, int]]]:
        chosen = self.widened(nodes)
        charges: dict[str, dict[int, int]] = {}
        for kind, need in self.needs.items():
            for node in chosen:
                if amount := min(need, self.free[kind][node]):
                    charges.setdefault(kind, {})[node] = amount
                    need -= amount
        return cpulist.of(chosen), charges
