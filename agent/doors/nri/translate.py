"""NRI's messages to the engine's terms, and back. No I/O."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from agent.cgroups import paths, sizes
from agent.engine import placement_file
from agent.engine.core import Created
from agent.engine.pending_updates import ContainerUpdate
from agent.gen import nri_pb2 as nri
from agent.hooks.relay import protobuf
from agent.placement.records import Placement
from agent.policy import plugins
from agent.policy.rlimits import Limit
from agent.topology import cpulist, machine
from agent.topology.cpulist import Mask
from agent.workload import PLACEMENT_MOUNT, Container, DeviceNode, Pod, Size

_RUNNING = nri.Container.RUNNING, nri.Container.PAUSED
# The events of one pod come close together.
_expand = functools.lru_cache(maxsize=32)(paths.expand)


def pod(message: nri.Pod, *, brief: bool = False) -> Pod:
    """`brief` leaves out what only a request is made from, which is most of the work."""
    linux = message.linux
    cgroup = _expand(linux.cgroup_parent)
    return Pod(
        sandbox=message.id,
        uid=message.uid or message.id,
        namespace=message.namespace,
        name=message.name,
        annotations={} if brief else dict(message.annotations),
        cgroup=cgroup,
        guaranteed=paths.is_guaranteed(cgroup),
        total=size(linux.totals),
        labels={} if brief else dict(message.labels),
        runtime_handler=message.runtime_handler,
        netns="" if brief else next((each.path for each in linux.namespaces if each.type == "network"), ""),
    )


def container(message: nri.Container, owner: Pod, *, brief: bool = False) -> Container:
    linux = message.linux
    resources, devices = linux.resources, () if brief else linux.devices
    cpu = resources.cpu
    return Container(
        id=message.id,
        name=message.name or message.id,  # CRI-O has no name for a container that no kubelet made
        pod=owner,
        size=size(resources),
        cgroup=_expand(linux.cgroups_path),
        cpus=_mask(cpu.cpus),
        mems=_mask(cpu.mems),
        throttled=cpu.quota.value > 0,
        running=message.state in _RUNNING,
        devices=tuple(DeviceNode(d.path, d.type, d.major, d.minor) for d in devices) if devices else (),
        told_devices=_told(message.variables, "BAYPLAN_DEVICES") if devices else (),
        hides_huge_pages=not resources.huge_pages,
        told_plugins=() if brief else _told(message.variables, plugins.VARIABLE),
    )


def _told(variables: Sequence[bytes], name: str) -> tuple[str, ...]:
    prefix = f"{name}=".encode()
    if prefix not in b"".join(variables[:]):  # far quicker than a look at each
        return ()
    told = next((each.removeprefix(prefix) for each in variables if each.startswith(prefix)), b"")
    return tuple(told.decode(errors="replace").split(",")) if told else ()


def wanted(resources: nri.Resources, current: Container) -> Container:
    return current._replace(
        size=size(resources), cpus=_mask(resources.cpu.cpus), mems=_mask(resources.cpu.mems)
    )


def snapshot(
    message: nri.Snapshot, settled: Callable[[str], bool] = lambda _: False
) -> tuple[list[Pod], list[Container]]:
    """`settled` says by its id whether a container has its request already."""
    stopped = nri.Container.STOPPED
    alive = [(each, settled(each.id)) for each in message.containers if each.state != stopped]
    needed = {each.pod_id for each, brief in alive if not brief}
    pods = {each.id: pod(each, brief=each.id not in needed) for each in message.pods}
    containers = [
        container(each, pods.get(each.pod_id) or Pod(each.pod_id, each.pod_id, "", ""), brief=brief)
        for each, brief in alive
    ]
    return list(pods.values()), containers


def size(resources: nri.Resources) -> Size:
    cpu, memory = resources.cpu, {}
    if (limit := resources.memory.limit.value) > 0:
        memory[machine.RAM] = limit
    if huge := resources.huge_pages:
        memory |= sizes.huge_pages_by_kind((pages.page_size, pages.limit) for pages in huge)
    return Size(sizes.millicpus(cpu.shares.value, cpu.quota.value, cpu.period.value), memory)


def _mask(text: str) -> Mask:
    try:
        return cpulist.parse(text) if text else 0
    except ValueError:
        return 0  # the kernel would not have taken it either


def create_reply(created: Created) -> bytes:
    reply, request = nri.CreateReply(), created.grant.request
    if created.own.cpus or created.own.cgroup_keys:
        _set(reply.adjust.linux.resources, created.own)
    add_rlimits(reply.adjust, request.rlimits)
    if request.memory_policy != "default" and created.own.mems:
        _set_policy(reply.adjust.linux.memory_policy, request.memory_policy, created.grant.placement)
    for device in created.grant.devices:
        # The runtime adds the cgroup rule along with the node.
        node = reply.adjust.linux.devices.add(
            path=device.path, type=device.type, major=device.major, minor=device.minor
        )
        node.mode.value, node.uid.value, node.gid.value = device.mode, device.uid, device.gid
    for name, value in created.grant.variables.items():
        reply.adjust.variables.add(name=name, value=value)
    for mount in created.grant.mounts:
        reply.adjust.mounts.add(
            destination=mount.destination, type="bind", source=mount.source, options=mount.options
        )
    if created.notice:
        _add_notice(reply.adjust, created.notice)
    return reply.SerializeToString() + _updates(created.others, nri.CreateReply.UPDATES_FIELD_NUMBER)


def _add_notice(adjustment: nri.Adjustment, notice: placement_file.Notice) -> None:
    for name, value in notice.variables.items():
        adjustment.variables.add(name=name, value=value)
    if notice.folder:
        adjustment.mounts.add(
            destination=PLACEMENT_MOUNT,
            type="bind",
            source=notice.folder,
            options=placement_file.OPTIONS,
        )


def _set_policy(policy: nri.MemoryPolicy, name: str, placement: Placement) -> None:
    nodes = placement.bound
    policy.nodes = cpulist.render(nodes)
    policy.mode = {"bind": policy.BIND, "interleave": policy.INTERLEAVE}.get(name) or (
        policy.PREFERRED if nodes.bit_count() == 1 else policy.PREFERRED_MANY
    )


def add_rlimits(adjustment: nri.Adjustment, limits: Mapping[str, Limit]) -> None:
    for kind, limit in limits.items():
        adjustment.rlimits.add(type=f"RLIMIT_{kind.upper()}", soft=limit.soft, hard=limit.hard)


def updates_reply(orders: Iterable[ContainerUpdate], own: str = "") -> bytes:
    return _updates(orders, nri.UpdatesReply.UPDATES_FIELD_NUMBER, own)


def _updates(orders: Iterable[ContainerUpdate], field: int, own: str = "") -> bytes:
    """An order's updates differ only in the id, so all the rest is serialized once."""
    parts: list[bytes] = []
    for order in orders:
        # Another container may have ended meanwhile, and CRI-O would fail the whole request for that.
        update = nri.Update(ignore_failure=order.ids[0] != own)
        _set(update.linux.resources, order)
        tail = update.SerializeToString()
        for length, names in itertools.groupby(map(str.encode, order.ids), len):
            key = protobuf.prefix(nri.Update.CONTAINER_ID_FIELD_NUMBER, length)
            head = protobuf.prefix(field, len(key) + length + len(tail)) + key
            parts += (head, (tail + head).join(names), tail)
    return b"".join(parts)


def _set(resources: nri.Resources, order: ContainerUpdate) -> None:
    resources.cpu.cpus = cpulist.render(order.cpus)
    if order.mems:
        resources.cpu.mems = cpulist.render(order.mems)
    resources.unified.update(order.cgroup_keys)
    if order.unthrottle:
        # Given a period too, crun up to 1.21 turns -1 into a quota of 1% of a CPU.
        resources.cpu.quota.value, resources.cpu.period.value = order.no_quota, 0
