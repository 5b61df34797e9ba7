"""OCI specs to the engine's terms. No I/O."""

import json
import posixpath
from typing import NamedTuple

from agent.adjustment import ensure_table
from agent.cgroups import paths, sizes
from agent.errors import Refusal
from agent.hooks.oci.spec_json import Table, dump, get_table, load, well_formed
from agent.policy import device_hints, plugins
from agent.topology import cpulist, machine
from agent.workload import (
    NVIDIA_VARIABLE,
    STANDALONE_NAMESPACE,
    Container,
    DeviceNode,
    Pod,
    Runtime,
    Size,
    has_gpus_by_hook,
    named_gpus,
)

# In this annotation the wrapper saves the original `cpu` table, to tell a user's cpuset from its own later.
ORIGINAL = "bayplan.original-cpu"

CONTAINERD, CRIO, OTHER = Runtime("containerd"), Runtime("cri-o"), Runtime("podman")


class _Keys(NamedTuple):
    kind: str
    sandbox: str
    uid: str
    namespace: str
    pod: str
    name: str


_CRI, _POD = "io.kubernetes.cri.", "io.kubernetes.pod."
_KEYS = {
    CONTAINERD: _Keys(
        f"{_CRI}container-type",
        f"{_CRI}sandbox-id",
        f"{_CRI}sandbox-uid",
        f"{_CRI}sandbox-namespace",
        f"{_CRI}sandbox-name",
        f"{_CRI}container-name",
    ),
    CRIO: _Keys(
        "io.kubernetes.cri-o.ContainerType",
        "io.kubernetes.cri-o.SandboxID",
        f"{_POD}uid",
        f"{_POD}namespace",
        f"{_POD}name",
        "io.kubernetes.container.name",
    ),
}


class State(NamedTuple):
    """What the runtime gives a hook on its standard input."""

    id: str
    bundle: str
    pid: int
    by_crun: bool


def state(content: bytes) -> State:
    what = "the state on the hook's standard input"
    given = load(content, what)
    with well_formed(what):
        return State(
            id=_text(given["id"]),
            bundle=_text(given["bundle"]),
            pid=int(given.get("pid") or 0),
            by_crun="root" in given,
        )


def _text(value: str) -> str:
    """Raises TypeError if the JSON has anything but a string here. Half a surrogate pair cannot be stored."""
    return value if str.isascii(value) else value.encode(errors="backslashreplace").decode()


def _cgroup(spec: Table) -> str:
    """Empty if the runtime will choose one below its caller's."""
    name = get_table(spec, "linux").get("cgroupsPath") or ""
    if "\0" in name or "\n" in name or _text(name) != name:  # no cgroup can be found under such a name
        raise ValueError(f"its cgroupsPath is {name[:80]!r}")
    return paths.expand(name) if name.startswith("/") or name.count(":") == 2 else ""


def _runtime(spec: Table, cgroup: str) -> Runtime:
    """By the cgroup first: CRI-O passes on any annotation, so a pod could pose as containerd's."""
    name = posixpath.basename(cgroup)
    if name.startswith("crio-"):
        return CRIO
    if not name.startswith("libpod-") and _KEYS[CONTAINERD].kind in get_table(spec, "annotations"):
        return CONTAINERD
    return OTHER


def mark(identifier: str, spec: Table) -> None:
    """Notes in the spec the `cpu` table as it was first found, and puts that table back."""
    cpu = ensure_table(spec, "linux", "resources")["cpu"] = original_cpu(identifier, spec)
    ensure_table(spec, "annotations")[ORIGINAL] = f"{identifier} {dump(cpu).decode()}"


def is_marked(identifier: str, spec: Table) -> bool:
    """Whether the wrapper has edited the spec. An image or a pod could forge the key, but not the id."""
    return str(get_table(spec, "annotations").get(ORIGINAL)).startswith(f"{identifier} ")


def original_cpu(identifier: str, spec: Table) -> Table:
    if is_marked(identifier, spec):
        return load(spec["annotations"][ORIGINAL].removeprefix(identifier).encode(), ORIGINAL)
    return get_table(spec, "linux", "resources", "cpu")


def is_sandbox(spec: Table, found: Container) -> bool:
    keys = _KEYS.get(found.runtime or OTHER)
    return bool(keys and get_table(spec, "annotations").get(keys.kind) == "sandbox")


def container(identifier: str, spec: Table) -> Container:
    with well_formed("its config.json"):
        annotations = {_text(key): _text(text) for key, text in get_table(spec, "annotations").items()}
        cgroup, resources = _cgroup(spec), get_table(spec, "linux", "resources")
        cpu, runtime = get_table(resources, "cpu"), _runtime(spec, cgroup)
        devices, mounts = get_table(spec, "linux").get("devices") or (), spec.get("mounts") or ()
        mount_points = [_text(mount["destination"]) for mount in mounts]
        variables = get_table(spec, "process").get("env") or ()
        found = Container(
            id=identifier,
            name="main",
            pod=Pod(
                identifier,
                identifier,
                STANDALONE_NAMESPACE,
                identifier[:12],
                annotations,
                "",
                True,
                netns=_netns(spec),
            ),
            cgroup=cgroup,
            throttled=(cpu.get("quota") or 0) > 0,
            devices=tuple(
                DeviceNode(d["path"], d["type"], d.get("major", 0), d.get("minor", 0)) for d in devices
            ),
            listed_devices=_variable(spec, "BAYPLAN_DEVICES"),
            listed_plugins=_variable(spec, plugins.VARIABLE),
            hides_huge_pages=not resources.get("hugepageLimits"),
            runtime=runtime,
            gpus_by_hook=has_gpus_by_hook(_variable(spec, NVIDIA_VARIABLE), (d["path"] for d in devices)),
            named_gpus=named_gpus(_variable(spec, NVIDIA_VARIABLE), mount_points),
            user_namespace=_has_user_namespace(spec),
            hints=device_hints.read(variables, mount_points, annotations.items()),
        )
        if found.privileged:
            found = found._replace(device_rules=_device_rules(resources))
        if runtime == OTHER:
            as_given = wanted(resources | {"cpu": original_cpu(identifier, spec)}, found)
            return as_given._replace(cpus=_mask(cpu, "cpus"), mems=_mask(cpu, "mems"))
        keys, parent = _KEYS[runtime], posixpath.dirname(cgroup)
        sandbox, uid, namespace, pod, name = (annotations.get(key, "") for key in keys[1:])
        # containerd 1.6 names no uid, but the kubelet has put it in the cgroup.
        uid = uid or paths.pod_uid(parent) or sandbox
        owner = Pod(
            sandbox or identifier, uid, namespace, pod, annotations, parent, paths.is_guaranteed(parent)
        )
        return wanted(resources, found._replace(name=name or identifier, pod=owner))


def _variable(spec: Table, name: str) -> tuple[str, ...]:
    """The comma-separated items of an environment variable."""
    entries = [each for each in get_table(spec, "process").get("env") or () if each.startswith(f"{name}=")]
    return tuple(_text(entries[0]).partition("=")[2].split(",")) if entries else ()


def _device_rules(resources: Table) -> frozenset[tuple[str, int, int]]:
    rules = (rule for rule in resources.get("devices") or () if rule.get("allow") and "minor" in rule)
    return frozenset((rule.get("type"), rule.get("major"), rule["minor"]) for rule in rules)


def wanted(resources: Table, current: Container) -> Container:
    """The container with what a `linux.resources` table asks for."""
    with well_formed("its table of resources"):
        cpu, memory = get_table(resources, "cpu"), {}
        if (limit := get_table(resources, "memory").get("limit") or 0) > 0:
            memory[machine.RAM] = int(limit)
        memory |= sizes.huge_pages_by_kind(
            (it["pageSize"], it["limit"]) for it in resources.get("hugepageLimits") or ()
        )
        shares, quota, period = (int(cpu.get(key) or 0) for key in ("shares", "quota", "period"))
        cpus, mems = _mask(cpu, "cpus"), _mask(cpu, "mems")
    if not current.pod.standalone:
        size = sizes.of_container(shares, quota, period, memory, guaranteed=current.pod.guaranteed)
        return current._replace(size=size, cpus=cpus, mems=mems, throttled=quota > 0)
    # Outside Kubernetes, --cpus sets a quota and no shares.
    size = Size(max(round(quota * 1000 / (period or 100_000)), 0), memory)
    return current._replace(size=size, cpus=cpus, mems=mems, named_cpus=cpus, named_mems=mems)


def with_sandbox(pod: Pod, spec: Table) -> Pod:
    """Adds what only the spec of the pod's sandbox says."""
    with well_formed("its sandbox's config.json"):
        annotations = get_table(spec, "annotations")
        text = annotations.get("pod-linux-resources.crio.io")
        text = text or annotations.get("io.kubernetes.cri-o.PodLinuxResources")
        if text:
            given = json.loads(text) or {}
            values = [
                given.get(key) for key in ("cpu_shares", "cpu_quota", "cpu_period", "memory_limit_in_bytes")
            ]
        else:
            values = [
                annotations.get(f"{_CRI}sandbox-{key}")
                for key in ("cpu-shares", "cpu-quota", "cpu-period", "memory")
            ]
        *cpu, memory = (int(value or 0) for value in values)
        total = Size(sizes.millicpus(*cpu), {machine.RAM: memory} if memory > 0 else {})
        handler = annotations.get("io.kubernetes.cri-o.RuntimeHandler", "")
        return pod._replace(total=total, netns=_netns(spec), runtime_handler=handler)


def _has_user_namespace(spec: Table) -> bool:
    """One that maps the host's root does not count, since the host's devices have their owner in it."""
    linux = get_table(spec, "linux")
    has_one = any(each.get("type") == "user" for each in linux.get("namespaces") or ())
    return has_one and all(each.get("hostID") for each in linux.get("uidMappings") or ())


def _netns(spec: Table) -> str:
    namespaces = get_table(spec, "linux").get("namespaces") or ()
    return next((each.get("path") or "" for each in namespaces if each.get("type") == "network"), "")


def _mask(cpu: Table, key: str) -> int:
    try:
        return cpulist.parse(cpu.get(key) or "")
    except ValueError as error:
        raise Refusal(f"its cpuset cannot have {key} {cpu[key][:80]!r}: {error}") from None
