"""What the fixtures in `every-field` and `defaults` mean.

Within a record no two fields have the same value, so that two stored names cannot be swapped unseen.
"""

from agent.gen.rpc.bayplan.v1 import Notification, NotifierResult, NotifyScope
from agent.install.manifest import Manifest, Original
from agent.placement.records import (
    Allocation,
    BeforeResize,
    Grant,
    NodeState,
    Placement,
    PluginHealth,
    PluginLease,
    PoolCpusets,
    Refused,
    RestartClaim,
    Why,
)
from agent.policy.devices import Device
from agent.policy.plugins import Mount
from agent.policy.request import DevicePoolRequest, PoolDevice, Request
from agent.policy.rlimits import Limit
from agent.policy.tuning import Frequency, Realtime, Tuning
from agent.state.history import Entry
from agent.state.undo import Record
from agent.topology.costs import Link, Site
from agent.workload import Runtime, Size

# Every field off its default.

DEVICE = Device(path="/dev/gpu0", type="c", major=195, minor=3, mode=0o640, uid=1000, gid=44)
SITE = Site(name="gpu0", node=1, path=("pci0000:80", "0000:80:01.0"))
MEMBER = PoolDevice(device=DEVICE, site=SITE, plugin="counted")
REQUEST = Request(
    size=Size(millicpus=4000, memory={"memory": 1 << 30, "hugepages-2Mi": 4 << 20}),
    guaranteed=True,
    wants="isolated",
    or_exclusive=True,
    requires_pinning="cpus.bayplan/container.main",
    numa="single-numa-node",
    numa_scope="pod",
    bind_memory=False,
    tuning=Tuning(
        load_balancing=False,
        host_processes=False,
        interrupts="housekeeping",
        wake_latency=0,
        governor="performance",
        frequency=Frequency(least=2_500_000, most=3_000_000),
        realtime=Realtime(policy="fifo", priority=10),
        realtime_budget=95,
    ),
    rlimits={"memlock": Limit(soft=4096, hard=2**64 - 1)},
    devices=(Device(path="/dev/sda", type="b", major=8, minor=1, mode=0o600, uid=7, gid=6),),
    profile="dpdk",
    notes=("a note on the request, with \N{MICRO SIGN}s in it",),
    numa_spread="even",
    prefer="memory",
    align="socket",
    cores="whole",
    core_type="performance",
    smt=False,
    plus_shared=True,
    memory_type=("dram", "hbm"),
    memory_policy="interleave",
    unlisted_pages=True,
    sites=(Site(name="eth1", node=0, path=("pci0000:00",)),),
    picks=(DevicePoolRequest(pool="gpu", number=1, members=(MEMBER,), preferred=("/dev/gpu0",)),),
    links=(Link(between=("/dev/gpu0", "/dev/gpu1"), cost=2),),
    origins={"interrupts": "irq-load-balancing.crio.io"},
    container_scoped=("cpus",),
    cgroup_keys={"memory.high": "1G"},
    left_to_runtime={"load_balancing": "disable"},
    subscribed=True,
    named_cpus=0xF000,
    named_mems=0b10,
    plugins={"counted": {"seats": 2}},
    preferred_nodes=0b100,
)
GRANT = Grant(
    id="id-full",
    sandbox="sandbox-1",
    uid="uid-1",
    namespace="ran",
    pod="du",
    name="main",
    cgroup="/kubepods/poduid-1/id-full",
    pod_cgroup="/kubepods/poduid-1",
    request=REQUEST,
    placement=Placement(
        cpu_order=(6, 7, 4, 5),
        mems=0b11,
        charges={"memory": {0: 1 << 29, 1: 1 << 28}, "hugepages-2Mi": {1: 4 << 20}},
        preferred=0b10,
        idle_siblings=0xA0,
        lost=0x10,
        nodes=0b1,
        devices=(MEMBER,),
    ),
    phase="started",
    since=1700000000.25,
    needs_update=True,
    before_resize=BeforeResize(
        size=Size(millicpus=2000),
        placement=Placement(cpu_order=(6, 7)),
        why=Why(basis="chosen"),
        request=Request(wants="exclusive"),
    ),
    why=Why(
        basis="resized",
        free=1 << 200 | 0xFF0,
        claimed_by_others=0x300,
        low_memory=0b100,
        device_cost=12,
        notes=("a note on the decision",),
        hotplug_problem="CPU 4 is offline",
    ),
    oci=True,
    missed_create=True,
    had_quota=True,
    allocations=(
        Allocation(
            plugin="counted",
            devices=("seat-0", "seat-1"),
            nodes=("/dev/seat0",),
            rlimits=("memlock",),
            variables={"SEATS": "0,1"},
            mounts=(Mount(source="/srv/seats", destination="/seats", writable=True),),
        ),
    ),
)


def _grant(name, request=None, **fields):
    return Grant(
        id=name,
        sandbox="sandbox-2",
        uid="uid-2",
        namespace="_host",
        pod="web",
        name=f"name-{name}",
        cgroup="/machine.slice/web",
        pod_cgroup="",
        request=request or Request(),
        **fields,
    )


# Flags have too few values to differ, so each has a row of its own too.
_FLAGS = [
    _grant("flag-1", needs_update=True, phase="created"),
    _grant("flag-2", oci=True),
    _grant("flag-3", missed_create=True),
    _grant("flag-4", had_quota=True),
    _grant("flag-5", Request(guaranteed=True)),
    _grant("flag-6", Request(or_exclusive=True)),
    _grant("flag-7", Request(bind_memory=False)),
    _grant("flag-8", Request(smt=False)),
    _grant("flag-9", Request(plus_shared=True)),
    _grant("flag-10", Request(unlisted_pages=True)),
    _grant("flag-11", Request(subscribed=True)),
    _grant("flag-12", Request(tuning=Tuning(load_balancing=False))),
    _grant("flag-13", Request(tuning=Tuning(host_processes=False))),
]

EVERY_FIELD = {
    "grant": {grant.id: grant for grant in (GRANT, *_FLAGS)},
    "claim": {
        "uid-3/main": RestartClaim(
            uid="uid-3",
            name="main",
            sandbox="sandbox-3",
            pod_cgroup="/kubepods/poduid-3",
            cpu_order=(9, 8),
            since=1700000001.5,
            stopped="id-stopped",
            devices=("/dev/gpu1",),
            nodes=0b10,
            mems=0b11,
            charges={"memory": {1: 1 << 27}},
        )
    },
    "refusal": {
        "uid-4/big": Refused(
            uid="uid-4",
            namespace="shop",
            pod="db",
            name="big",
            event="create",
            message="it asks for 30 exclusive CPUs",
            first=1700000002.5,
            last=1700000062.5,
            times=5,
            crowded_since=1700000012.5,
        )
    },
    "facts": {
        "": NodeState(
            boot="boot-1",
            synchronized=True,
            doors=("nri", "oci"),
            runtime=Runtime(name="cri-o", version="1.36.3"),
            sent=PoolCpusets("ff0c/3", "fffc/3//kubepods/burstable"),
            unconfirmed=("flag-1", "flag-2"),
            slices=("/kubepods/burstable",),
        )
    },
    "loan": {
        "counted/id-full": PluginLease(
            plugin="counted",
            id="id-full",
            name="main",
            namespace="ran",
            pod="du",
            uid="uid-1",
            devices=("seat-0", "seat-1"),
        )
    },
    "standing": {
        "counted": PluginHealth(
            boot="boot-1",
            fault="it does not answer",
            slow=True,
            unhealthy_devices=("seat-2 is too hot",),
            timeouts=3,
            blocked_until=1700000100.75,
            blocked_pod="uid-5",
        )
    },
}

# Every field at its default. The file leaves all of these out, so they are spelled out here.

_NO_SIZE = Size(millicpus=0, memory={})
_NO_PLACEMENT = Placement(
    cpu_order=(), mems=0, charges={}, preferred=0, idle_siblings=0, lost=0, nodes=0, devices=()
)
_NO_REASON = Why(
    basis="", free=0, claimed_by_others=0, low_memory=0, device_cost=0, notes=(), hotplug_problem=""
)
_PLAIN_REQUEST = Request(
    size=_NO_SIZE,
    guaranteed=False,
    wants="shared",
    or_exclusive=False,
    requires_pinning="",
    numa="best-effort",
    numa_scope="container",
    bind_memory=True,
    tuning=Tuning(
        load_balancing=True,
        host_processes=True,
        interrupts="on",
        wake_latency=None,
        governor="",
        frequency=Frequency(least=0, most=0),
        realtime=Realtime(policy="", priority=0),
        realtime_budget=0,
    ),
    rlimits={},
    devices=(),
    profile="",
    notes=(),
    numa_spread="none",
    prefer="caches",
    align="none",
    cores="packed",
    core_type="any",
    smt=True,
    plus_shared=False,
    memory_type=(),
    memory_policy="default",
    unlisted_pages=False,
    sites=(),
    picks=(),
    links=(),
    origins={},
    container_scoped=(),
    cgroup_keys={},
    left_to_runtime={},
    subscribed=False,
    named_cpus=0,
    named_mems=0,
    plugins={},
    preferred_nodes=0,
)
_PLAIN_GRANT = _grant(
    "plain",
    _PLAIN_REQUEST,
    placement=_NO_PLACEMENT,
    phase="provisional",
    since=0,
    needs_update=False,
    before_resize=None,
    why=_NO_REASON,
    oci=False,
    missed_create=False,
    had_quota=False,
    allocations=(),
)
_PLAIN_MEMBER = PoolDevice(
    device=Device(path="/dev/fuse", type="c", major=10, minor=229, mode=0o666, uid=0, gid=0),
    site=Site(name="fuse", node=-1, path=()),
    plugin="",
)
# It holds the records that a plain grant has none of.
_NESTED = _PLAIN_GRANT._replace(
    id="nested",
    name="name-nested",
    request=_PLAIN_REQUEST._replace(
        picks=(DevicePoolRequest(pool="fuse", number=1, members=(_PLAIN_MEMBER,), preferred=()),),
        links=(Link(between=(), cost=1),),
    ),
    before_resize=BeforeResize(size=_NO_SIZE, placement=_NO_PLACEMENT, why=_NO_REASON, request=None),
    allocations=(
        Allocation(plugin="bare", devices=(), nodes=(), rlimits=(), variables={}, mounts=()),
        Allocation(plugin="mounting", mounts=(Mount(source="/srv", destination="", writable=False),)),
    ),
)

DEFAULTS = {
    "grant": {"plain": _PLAIN_GRANT, "nested": _NESTED},
    "claim": {
        "uid-3/": RestartClaim(
            uid="uid-3",
            name="",
            sandbox="",
            pod_cgroup="",
            cpu_order=(),
            since=0,
            stopped="",
            devices=(),
            nodes=0,
            mems=0,
            charges={},
        )
    },
    "refusal": {
        "uid-4/big": Refused(
            uid="uid-4",
            namespace="shop",
            pod="db",
            name="big",
            event="start",
            message="no",
            first=1.5,
            last=2.5,
            times=1,
            crowded_since=0,
        )
    },
    "facts": {
        "": NodeState(
            boot="",
            synchronized=False,
            doors=(),
            runtime=Runtime(name="", version=""),
            sent=PoolCpusets("", ""),
            unconfirmed=(),
            slices=(),
        )
    },
    "loan": {
        "bare/x": PluginLease(plugin="bare", id="x", name="c", namespace="n", pod="p", uid="u", devices=())
    },
    "standing": {
        "bare": PluginHealth(
            boot="", fault="", slow=False, unhealthy_devices=(), timeouts=0, blocked_until=0, blocked_pod=""
        )
    },
}

# The other files. The first of each kind has every field off its default.

HISTORY = [
    Entry(
        time=1700000000.25,
        event="refused",
        message="create refused: 5 \N{MICRO SIGN}s is too short",
        level="warning",
        namespace="ran",
        pod="du",
        container="main",
        uid="uid-1",
        id="id-full",
        pool="exclusive",
        cpus="4-7",
        mems="0-1",
        mode="observe",
    ),
    Entry(time=1700000001.5, event="repaired", message="a cpuset was set again"),
]

# One line of the file each. None removes a record.
UNDO_WRITES = [
    {
        "/slice": Record(
            kind="slices", before="", value=None, was="0-15", systemd_knows=False, substituted=True
        ),
        "/shield": Record(
            kind="shield", before="0-15", value="0-1", was="0-7", systemd_knows=False, substituted=False
        ),
        "/gone": Record(kind="power", before="0", value="n/a"),
    },
    {
        "/pod": Record(kind="pod quotas", before="200000 100000", value="max"),
        "/own": Record(kind="containers' own", before="max", value="max"),
        "/irqbalance": Record(kind="irqbalance", before="", value="IRQBALANCE_BANNED_CPULIST=2-3"),
        "/timer": Record(kind="timer", before="", value="on"),
        "/flag": Record(kind="balancing", before="1", value="0"),
        "/budget": Record(kind="budgets", before="950000", value="-1"),
        "/irq": Record(kind="interrupts", before="0-15", value="0-1,4-15"),
        "/governor": Record(kind="power", before="powersave", value="performance"),
        "/partition": Record(kind="partitions", before="member", value="isolated"),
        "/cover": Record(kind="cover", before="", value="0-1,4-15"),
        "/cpuset": Record(kind="announced", before="4-15", value=None, systemd_knows=False),
        "init": Record(kind="init", before="0-15", value="0-1,4-15"),
        "/process": Record(kind="affinities", before="12=2-5", value="2-3"),
    },
    {"/gone": None, "/timer": Record(kind="timer", before="", value=None, systemd_knows=False)},
]

MANIFEST = Manifest(
    python="/opt/bayplan/bin/python",
    config="/etc/bayplan/config.toml",
    run_dir="/run/bayplan",
    state_dir="/var/lib/bayplan",
    files=("/etc/systemd/system/bayplan.service", "/usr/local/bin/bayplan-hook"),
    folders=("/etc/bayplan",),
    originals={
        "/etc/containerd/config.toml": Original(
            text="version = 2\n", written="version = 2\n#\n", exact=False
        ),
        "/etc/crio/crio.conf": Original(text=None, written="[crio]\n", exact=True),
    },
)

NOTIFICATION = Notification(
    id="reload-1",
    notifier="reload",
    cause="request",
    scope=NotifyScope(selector="app=web", namespace="shop", pod="web-0", container="main", all=True),
    time=1700000000.25,
    finished=True,
    repeated=True,
    pods_matched=3,
    pods_skipped=2,
    results=[
        NotifierResult(
            namespace="shop",
            pod="web-0",
            container="main",
            container_id="id-web",
            outcome="failed",
            message="it ended with status 3",
            exit_code=3,
            stdout="out",
            stderr="err",
            truncated=True,
            seconds=0.5,
        )
    ],
)
