"""Times placement decisions on made-up machines that are kept about three quarters full.

A decision is the whole step from a request to a grant in the ledger, or to a refusal. Run it from the
repository's root: python -m bench.placement
"""

import argparse
import contextlib
import statistics
import time
from random import Random
from typing import NamedTuple

from agent.errors import Refusal
from agent.placement import lifecycle
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.policy import config, resolve
from agent.topology import shapes
from agent.topology.machine import RAM, Machine
from agent.workload import Container, Pod, Runtime, Size
from tests.fakes.pure_node import FakeHost

CONFIG = config.parse(
    {
        "bench.toml": """
        cpu.reserved = "0-1"
        device_pools.gpu.devices = ["/dev/gpu*"]
        device_pools.nic.devices = ["/dev/nic*"]
        """
    }
)
FULL = 0.75
WARM_UP = 200


class Load(NamedTuple):
    shape: str
    sizes: tuple[int, ...]  # of the requests, in CPUs


LOADS = {
    "256 CPUs, 2 nodes": Load("2 sockets, 64 cores, SMT, 8 caches, 512Gi", (1, 2, 2, 3, 4, 4, 8, 16, 32)),
    "256 CPUs, 8 nodes": Load(
        "2 sockets, 64 cores, SMT, 4 nodes, 8 caches, 128Gi", (1, 2, 2, 3, 4, 4, 8, 16, 32)
    ),
    "2048 CPUs, 64 nodes": Load(
        "16 sockets, 64 cores, SMT, 4 nodes, 8 caches, 128Gi", (1, 2, 3, 4, 8, 16, 32, 64, 128)
    ),
}
SETTINGS: dict[str, dict[str, str]] = {
    "default": {},
    "single-numa-node": {"numa.bayplan": "single-numa-node"},
    "whole cores": {"cores.bayplan": "whole"},
    "pod scope": {"numa-scope.bayplan": "pod"},
    "a GPU and a NIC": {"device-pools.bayplan": "gpu,nic"},
}


def with_devices(machine: Machine) -> FakeHost:
    """Eight GPUs and eight NICs, a pair behind each PCIe switch."""
    host = FakeHost()
    for switch in range(8):
        for kind in "gpu", "nic":
            host.plug(f"/dev/{kind}{switch}", switch * len(machine.nodes) // 8, f"switch{switch}")
    return host


def measure(load: Load, annotations: dict[str, str], decisions: int) -> list[float]:
    """Milliseconds of this thread's CPU time for each decision."""
    machine, ledger, random = shapes.machine(load.shape), Ledger(), Random(1)
    pools, host = Pools.configured(machine, CONFIG), with_devices(machine)
    running: list[Pod] = []
    times = []
    for serial in range(WARM_UP + decisions):
        most = 4 if "device-pools.bayplan" in annotations else serial + 1
        while len(running) > most or ledger.grants.held.bit_count() > FULL * machine.online.bit_count():
            lifecycle.remove_pod(ledger, running.pop(random.randrange(len(running))), 0)
        ledger.accept()
        count, name = random.choice(load.sizes), str(serial)
        size = Size(count * 1000, {RAM: count << 31})
        pod = Pod(name, name, "bench", name, annotations, guaranteed=True, total=size)
        container = Container(name, "app", pod, size)
        request = resolve.resolve(container, CONFIG, Runtime(), host, locator=host)
        started = time.thread_time()
        with contextlib.suppress(Refusal):
            lifecycle.create(pools, ledger, container, request, 0)
            ledger.accept()
            running.append(pod)
        times.append((time.thread_time() - started) * 1000)
        ledger.roll_back()
    return times[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=2000, help="for each machine and setting")
    parser.add_argument("--rounds", type=int, default=5, help="each decision counts with its fastest")
    arguments = parser.parse_args()
    decisions = max(arguments.decisions, 2)
    # A virtual machine's speed varies by a factor of two, for seconds at a time. All rounds decide alike.
    rounds = [
        {
            (name, title): measure(load, SETTINGS[name], decisions)
            for name in SETTINGS
            for title, load in LOADS.items()
        }
        for _ in range(max(arguments.rounds, 1))
    ]
    print(f"| Median / 99th percentile, ms | {' | '.join(LOADS)} |")
    print("|---|" + "--:|" * len(LOADS))
    for name in SETTINGS:
        runs = (list(map(min, zip(*(each[name, title] for each in rounds), strict=True))) for title in LOADS)
        cells = (f"{statistics.median(run):.2f} / {statistics.quantiles(run, n=100)[98]:.2f}" for run in runs)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
