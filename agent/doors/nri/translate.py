"""NRI's messages to the engine's terms, and back. No I/O."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from google.protobuf.message import DecodeError

from agent import adjustment
from agent.cgroups import paths, sizes
from agent.engine.core import Created
from agent.engine.pending_updates import ContainerUpdate
from agent.gen import nri_pb2 as nri
from agent.hooks.relay import protobuf
from agent.policy import device_hints, plugins
from agent.topology import cpulist, machine
from agent.topology.cpulist import Mask
from agent.workload import (
    NVIDIA_MOUNTS,
    NVIDIA_VARIABLE,
    Container,
    DeviceHint,
    DeviceNode,
    Pod,
    Size,
    has_gpus_by_hook,
    is_privileged,
    named_gpus,
)

_RUNNING = nri.Container.RUNNING, nri.Container.PAUSED
_HINT_VARIABLES = tuple(map(str.encode, device_hints.VARIABLES))
_VARIABLE_WORDS = b"BAYPLAN_", *_HINT_VARIABLES
_CDI_ANNOTATIONS = device_hints.CDI_ANNOTATIONS.encode()
_NVIDIA_MOUNTS = NVIDIA_MOUNTS.encode()


@functools.lru_cache(maxsize=32)  # the events of one pod come close together
def _expand(name: str) -> str:
    return "" if "\0" in name else paths.expand(name)  # no cgroup can have such a name


def pod(message: nri.Pod, *, brief: bool = False) -> Pod:
    """`brief` leaves out what only a request is made from, which is most of the work."""
    linux = message.linux
    cgroup = _expand(linux.cgroup_parent)
    return Pod(
        sandbox=message.id,
        uid=message.uid or message.id,
        namespace=message.namespace,
        name=message.name,
        annotations={} if brief else _as_dict(message.annotations),
        cgroup=cgroup,
        guaranteed=paths.is_guaranteed(cgroup),
        total=size(linux.totals),
        labels={} if brief else _as_dict(message.labels),
        runtime_handler=message.runtime_handler,
        pid=message.pid,
        overhead=sizes.millicpus(linux.overhead.cpu.shares.value, 0, 0) if linux.HasField("overhead") else 0,
        netns="" if brief else next((each.path for each in linux.namespaces if each.type == "network"), ""),
    )


def _as_dict(entries: Mapping[str, str]) -> dict[str, str]:
    return {key: entries[key] for key in entries}  # `dict` would iterate in Python


def container(message: nri.Container, owner: Pod, *, brief: bool = False) -> Container:
    linux = message.linux
    resources, devices = linux.resources, () if brief else linux.devices
    cpu = resources.cpu
    # Few containers have any of the variables or mounts that matter, and one search is far quicker than many.
    has_variables = not brief and _has_any(message.variables, _VARIABLE_WORDS)
    names_gpus = has_variables or (not brief and _NVIDIA_MOUNTS in b"".join(message.mounts[:]))
    has_hints = names_gpus or (not brief and _names_cdi_devices(message))
    nodes = tuple(DeviceNode(d.path, d.type, d.major, d.minor) for d in devices) if devices else ()
    return Container(
        id=message.id,
        name=message.name or message.id,  # CRI-O has no name for a container that no kubelet made
        pod=owner,
        size=size(resources, guaranteed=owner.guaranteed),
        cgroup=_expand(linux.cgroups_path),
        cpus=_mask(cpu.cpus),
        mems=_mask(cpu.mems),
        throttled=cpu.quota.value > 0,
        running=message.state in _RUNNING,
        devices=nodes,
        listed_devices=_told(message.variables, "BAYPLAN_DEVICES") if has_variables and devices else (),
        hides_huge_pages=not resources.huge_pages,
        listed_plugins=_told(message.variables, plugins.VARIABLE) if has_variables else (),
        gpus_by_hook=has_variables and _gpus_by_hook(message),
        named_gpus=named_gpus(_told(message.variables, NVIDIA_VARIABLE), _gpu_mounts(message))
        if names_gpus
        else (),
        user_namespace=not brief and any(each.type == "user" for each in linux.namespaces),
        hints=_hints(message) if has_hints else (),
        device_rules=_device_rules(resources) if nodes and is_privileged(nodes) else frozenset(),
    )


def _has_any(items: Sequence[bytes], words: Iterable[bytes]) -> bool:
    return any(map(b"".join(items[:]).__contains__, words))


def _gpus_by_hook(message: nri.Container) -> bool:
    visible = _told(message.variables, NVIDIA_VARIABLE)
    return has_gpus_by_hook(visible, (device.path for device in message.linux.devices))


def _gpu_mounts(message: nri.Container) -> list[str]:
    mount_points = []
    for mount in message.mounts[:]:
        if _NVIDIA_MOUNTS in mount:
            with contextlib.suppress(DecodeError):  # a path that is not UTF-8
                mount_points.append(nri.Adjustment.Mount.FromString(mount).destination)
    return mount_points


def _names_cdi_devices(message: nri.Container) -> bool:
    return bool(message.cdi_devices) or _CDI_ANNOTATIONS in b"".join(message.annotations[:])


def _hints(message: nri.Container) -> tuple[DeviceHint, ...]:
    variables = [each for each in message.variables[:] if each.startswith(_HINT_VARIABLES)]
    annotations = []
    for encoded in [each for each in message.annotations[:] if _CDI_ANNOTATIONS in each][: device_hints.MOST]:
        with contextlib.suppress(DecodeError):  # a text that is not UTF-8
            annotation = nri.Container.Annotation.FromString(encoded)
            annotations.append((annotation.key, annotation.value))
    return device_hints.read(
        (each.decode(errors="replace") for each in variables),
        _gpu_mounts(message),
        annotations,
        (device.name for device in message.cdi_devices),
    )


def _device_rules(resources: nri.Resources) -> frozenset[tuple[str, int, int]]:
    rules = (rule for rule in resources.device_rules if rule.allow and rule.HasField("minor"))
    return frozenset((rule.type, rule.major.value, rule.minor.value) for rule in rules)


def _told(variables: Sequence[bytes], name: str) -> tuple[str, ...]:
    prefix = f"{name}=".encode()
    if not _has_any(variables, [prefix]):
        return ()
    told = next((each.removeprefix(prefix) for each in variables if each.startswith(prefix)), b"")
    return tuple(told.decode(errors="replace").split(",")) if told else ()


def wanted(resources: nri.Resources, current: Container) -> Container:
    return current._replace(
        size=size(resources, guaranteed=current.pod.guaranteed),
        throttled=resources.cpu.quota.value > 0,
        cpus=_mask(resources.cpu.cpus),
        mems=_mask(resources.cpu.mems),
    )


def snapshot(message: nri.Snapshot, has_request: Callable[[str], bool]) -> tuple[list[Pod], list[Container]]:
    """`has_request` takes a container's id."""
    stopped = nri.Container.STOPPED
    # An earlier release's grants do not record where GPUs come from.
    alive = [
        (each, has_request(each.id) and not _gpus_by_hook(each))
        for each in message.containers
        if each.state != stopped
    ]
    if not all(brief for _, brief in alive):  # a pod's containers in a row read its YAML only once
        first = {each.pod_id: index for index, (each, _) in reversed(list(enumerate(alive)))}
        alive.sort(key=lambda entry: first[entry[0].pod_id])
    needed = {each.pod_id for each, brief in alive if not brief}
    pods = {each.id: pod(each, brief=each.id not in needed) for each in message.pods}
    containers = [
        container(each, pods.get(each.pod_id) or Pod(each.pod_id, each.pod_id, "", ""), brief=brief)
        for each, brief in alive
    ]
    return list(pods.values()), containers


def size(resources: nri.Resources, *, guaranteed: bool = False) -> Size:
    cpu, memory = resources.cpu, {}
    if (limit := resources.memory.limit.value) > 0:
        memory[machine.RAM] = limit
    if huge := resources.huge_pages:
        memory |= sizes.huge_pages_by_kind((pages.page_size, pages.limit) for pages in huge)
    return sizes.of_container(
        cpu.shares.value, cpu.quota.value, cpu.period.value, memory, guaranteed=guaranteed
    )


def _mask(text: str) -> Mask:
    try:
        return cpulist.parse(text) if text else 0
    except ValueError:
        return 0  # the kernel would not have taken it either


def create_reply(created: Created) -> bytes:
    reply = nri.CreateReply()
    adjustment.to_nri(created.adjustment, reply.adjust)
    return reply.SerializeToString() + _updates(created.others, nri.CreateReply.UPDATES_FIELD_NUMBER)


def updates_reply(updates: Iterable[ContainerUpdate], own: str = "") -> bytes:
    return _updates(updates, nri.UpdatesReply.UPDATES_FIELD_NUMBER, own)


def _updates(updates: Iterable[ContainerUpdate], field: int, own: str = "") -> bytes:
    """The messages of one update differ only in the container's id, so all the rest is serialized once."""
    parts: list[bytes] = []
    for update in updates:
        # Another container may have ended meanwhile, and CRI-O would fail the whole request for that.
        message = nri.Update(ignore_failure=update.ids[0] != own)
        adjustment.resources_to_nri(adjustment.of_update(update), message.linux.resources)
        tail = message.SerializeToString()
        for length, ids in itertools.groupby(map(str.encode, update.ids), len):
            key = protobuf.prefix(nri.Update.CONTAINER_ID_FIELD_NUMBER, length)
            head = protobuf.prefix(field, len(key) + length + len(tail)) + key
            parts += (head, (tail + head).join(ids), tail)
    return b"".join(parts)
