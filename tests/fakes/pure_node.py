"""A node without I/O: policy, placement and ledger, driven as the engine drives them."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import count

from agent.engine.pending_updates import marking_moves
from agent.errors import Refusal
from agent.placement import adoption, explain, hotplug, lifecycle
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED
from agent.policy import config, resolve
from agent.policy.devices import Device
from agent.topology import cpulist, shapes
from agent.topology.costs import Site
from agent.topology.machine import RAM, Machine, Node
from agent.workload import Container, DeviceNode, Pod, Runtime, Size

GIB = 1 << 30
HUGE = "hugepages-2Mi"
CONTAINERD = Runtime("containerd", "2.1.9")


def shaped(sockets=2, cores=4, threads=2, **more) -> Machine:
    """By default node 0 has CPUs 0-7 and node 1 has 8-15, with siblings 2k and 2k+1."""
    return shapes.build(
        shapes.Shape(sockets, cores, threads, **{"memory": 16 * GIB, "adjacent": True} | more)
    )


def altered(machine: Machine, *, offline="", isolated="", memory=None, types=None, distances=None) -> Machine:
    """`memory` maps nodes to bytes or to bytes by kind. A node that the machine lacks gets no CPUs."""
    online = machine.online & ~cpulist.parse(offline)
    ids = sorted({*machine.nodes, *(memory or ())})
    far = {(a, b): d for pair, d in (distances or {}).items() for a, b in (pair, pair[::-1])}
    nodes = {}
    for number in ids:
        node = machine.nodes.get(number) or Node(number, 0, {}, {number: 10})
        size = (memory or {}).get(number, node.memory)
        nodes[number] = Node(
            number,
            node.cpus & online,
            ({RAM: size} if size else {}) if isinstance(size, int) else size,
            {other: far.get((number, other), node.distances.get(other, 30)) for other in ids},
            (types or {}).get(number, node.memory_type),
        )

    def clipped(groups):
        return tuple(group & online for group in groups if group & online)

    return Machine(
        online,
        (cpulist.parse(isolated) or machine.isolated) & online,
        nodes,
        clipped(machine.caches),
        clipped(machine.cores),
        sockets=clipped(machine.sockets),
        efficient=machine.efficient & online,
    )


def size(cpus: float, memory: float = 0, huge: float = 0) -> Size:
    """Memory in GiB."""
    amounts = {RAM: int(memory * GIB), HUGE: int(huge * GIB)}
    return Size(round(cpus * 1000), {kind: amount for kind, amount in amounts.items() if amount})


def pod(name="pod", annotations=None, *, namespace="default", guaranteed=True, total=None, **more) -> Pod:
    return Pod(
        f"sandbox-{name}", name, namespace, name, annotations or {}, "", guaranteed, total or Size(), **more
    )


def asking(**settings) -> dict[str, str]:
    """Pod-wide annotations."""
    return {f"{name.replace('_', '-')}.bayplan": value for name, value in settings.items()}


class FakeHost:
    def __init__(self) -> None:
        self.devices = {
            "/dev/fuse": Device("/dev/fuse", "c", 10, 229),
            "/dev/net/tun": Device("/dev/net/tun", "c", 10, 200),
            "/dev/sda": Device("/dev/sda", "b", 8, 0),
            "/dev/net/link": Device("/dev/sda", "b", 8, 0),
        }
        self.sites: dict[tuple[str, int, int], Site] = {}
        self.nics_by_netns: dict[str, tuple[Site, ...]] = {}

    def plug(self, path: str, node: int, *bridges: str) -> DeviceNode:
        """A PCI device, below its node's root complex and these bridges."""
        device = self.devices[path] = Device(path, "c", 240, len(self.devices))
        self.sites[device.number] = Site(path, node, (f"root{node}", *bridges, path))
        return DeviceNode(*device[:4])

    def site(self, device):
        return self.sites.get(device[1:])

    def function(self, address):
        """Its functions are known by the paths of their nodes."""
        return next((site for site in self.sites.values() if site.name == address), None)

    def gpus(self, names):
        return {}

    def cdi_nodes(self, names):
        return {}

    def nics(self, netns):
        return self.nics_by_netns.get(netns, ())

    def paths(self, pattern):
        return [path for path in self.devices if fnmatchcase(path, pattern)]

    def device(self, path):
        return self.devices.get(path)

    def nr_open(self):
        return 1 << 20


class PureNode:
    def __init__(self, machine: Machine | None = None, toml: str = "", runtime: Runtime = CONTAINERD) -> None:
        self.machine = machine or shaped()
        self.config = config.parse({"config.toml": toml})
        self.runtime = runtime
        self.host = FakeHost()
        self.ledger = Ledger()
        self.now = 0.0
        self.pods: dict[str, Pod] = {}
        self._serial = count()

    @property
    def pools(self) -> Pools:
        return Pools.configured(self.machine, self.config)

    @property
    def shared(self) -> str:
        return cpulist.render(self.pools.shared(self.ledger.grants.held))

    @contextmanager
    def event(self) -> Iterator[None]:
        try:
            yield
        except Refusal:
            self.ledger.roll_back()
            raise
        self.ledger.accept()

    def container(self, cpus=2, of: Pod | None = None, name="app", *, memory=0, huge=0, **more) -> Container:
        serial = next(self._serial)
        of = of or pod(f"pod{serial}")
        self.pods[of.uid] = of
        return Container(f"id{serial}", name, of, size(cpus, memory, huge), **more)

    def resolve(self, container: Container):
        return resolve.resolve(container, self.config, self.runtime, self.host, locator=self.host)

    def request(self, annotations=None, cpus=2, name="app", **about_pod):
        return self.resolve(self.container(cpus, pod("pod", annotations, **about_pod), name))

    def create(self, *args, **more):
        container = self.container(*args, **more)
        with self.event(), marking_moves(self.ledger, container.id):
            return lifecycle.create(self.pools, self.ledger, container, self.resolve(container), self.now)

    def ask(self, count, /, *, memory=0, huge=0, has=(), **settings):
        """Creates the only container of a new pod with these annotations."""
        of = pod(f"pod{next(self._serial)}", asking(**settings))
        return self.create(count, of, memory=memory, huge=huge, devices=tuple(has))

    def occupy(self, cpus: str, memory=0):
        """Puts a pinned container of another pod on exactly these CPUs."""
        mask = cpulist.parse(cpus)
        mems = self.machine.nodes_of(mask)
        found = self.container(mask.bit_count(), memory=memory, throttled=False)
        (grant,) = self.adopt(found._replace(cpus=mask, mems=mems))
        assert grant.cpus == mask
        return grant

    def adopt(self, *containers: Container, sharing=()):
        found = [(container, self.resolve(container)) for container in containers]
        with self.event():
            adoption.adopt(self.pools, self.ledger, found, set(map(cpulist.parse, sharing)), self.now)
        return [self.ledger.grants.rows[container.id] for container in containers]

    def resize(self, grant, cpus, memory=0):
        current = self.ledger.grants.rows[grant.id]
        with self.event(), marking_moves(self.ledger, grant.id):
            lifecycle.resize(self.pools, self.ledger, current, size(cpus, memory), self.pods[grant.uid].total)
        return self.current(grant)

    def start(self, grant):
        with self.event():
            if running := self.ledger.grants.rows.get(grant.id):
                lifecycle.advance(self.ledger, running, STARTED)
        return grant

    def stop(self, grant) -> None:
        """After it has run."""
        self.start(grant)
        with self.event():
            lifecycle.stop(self.ledger, grant.id, self.now)

    def remove_pod(self, of: Pod) -> None:
        with self.event():
            lifecycle.remove_pod(self.ledger, of, self.now)

    def hotplug(self, machine: Machine):
        self.machine = machine
        with self.event(), marking_moves(self.ledger):
            moved = hotplug.run(self.pools, self.ledger)
        return [self.current(grant) for grant in moved]

    def problems(self) -> list[str]:
        return [problem.sentence for problem in hotplug.problems(self.pools, self.ledger)]

    def current(self, grant):
        return self.ledger.grants.rows[grant.id]

    def reasons(self, grant) -> list[str]:
        return explain.reasons(self.pools, self.ledger, self.current(grant))

    def cpuset(self, grant) -> str:
        return cpulist.render(self.ledger.plan(self.pools).cpuset(self.ledger.grants.rows[grant.id]))

    def snapshot(self):
        return {name: dict(table.rows) for name, table in self.ledger.tables.items()}, self.ledger.grants.held


def cpus(grant) -> str:
    return cpulist.render(grant.cpus)


def picked(grant) -> list[str]:
    return sorted(each.device.path.removeprefix("/dev/") for each in grant.placement.devices)


def mems(grant) -> str:
    return cpulist.render(grant.placement.mems)
