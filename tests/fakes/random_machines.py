"""Small machines of every awkward kind, from a seed."""

from itertools import combinations
from random import Random

from agent.topology import cpulist
from agent.topology.machine import RAM, Machine, Node
from tests.fakes.pure_node import GIB, HUGE


def machine(random: Random, most_cpus: int, *, odd_memory: bool = False) -> Machine:
    """Uneven nodes, caches that span them, cores of mixed widths, and CPU numbers in any order."""
    widths = random.choice([[1], [2], [2], [2, 1], [4], [4, 2, 1]])
    numbers = list(range(random.randint(most_cpus - 4, most_cpus)))
    online = cpulist.of(numbers)
    if random.random() < 0.5:
        random.shuffle(numbers)
    cores = []
    while numbers:
        width = random.choice(widths)
        if width > len(numbers):
            width = 1
        cores.append(cpulist.of(numbers[:width]))
        del numbers[:width]

    def divided(most: int) -> list[int]:
        cuts = sorted(random.sample(range(1, len(cores)), random.randint(0, min(most, len(cores)) - 1)))
        return [cpulist.union(cores[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    node_cpus = divided(4) + [0] * (odd_memory and random.random() < 0.3)
    ids = range(len(node_cpus))
    far = {pair: random.choice([12, 21, 32]) for pair in combinations(ids, 2)}
    nodes = {}
    for node, cpus in enumerate(node_cpus):
        memory = {RAM: 8 * GIB}
        if odd_memory:
            memory = {RAM: random.choice([2, 4, 8]) * GIB, HUGE: random.choice([0, 1, 2]) * GIB}
            memory = {} if node and cpus and random.random() < 0.2 else memory
        distances = {other: far.get((min(node, other), max(node, other)), 10) for other in ids}
        nodes[node] = Node(node, cpus, memory, distances, "dram" if cpus else "hbm")
    return Machine(
        online,
        0,
        nodes,
        tuple(divided(5)),
        tuple(cores),
        sockets=tuple(divided(2)),
        efficient=cpulist.union(core for core in cores if core.bit_count() < max(widths)),
    )
