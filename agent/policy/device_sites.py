"""Finds where the devices are that a container has, however they were passed to it."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from agent.policy import device_hints, settings
from agent.policy.devices import Lookup
from agent.policy.request import PoolDevice, Request
from agent.topology.costs import Site
from agent.workload import Container, DeviceNode

_NVIDIA_CDI_KIND = "nvidia.com/gpu"  # how the kinds of NVIDIA's runtime, device plugin and tools end


class Locator(Protocol):
    def site(self, device: DeviceNode) -> Site | None: ...
    def nics(self, netns: str) -> tuple[Site, ...]: ...
    def paths(self, pattern: str) -> list[str]: ...
    def function(self, address: str) -> Site | None: ...
    def gpus(self, names: Collection[str]) -> Mapping[str, Site]: ...
    def cdi_nodes(self, names: Collection[str]) -> Mapping[str, Mapping[str, str]]: ...


def of_container(
    request: Request, container: Container, pooled: Sequence[PoolDevice], lookup: Lookup, locator: Locator
) -> tuple[Site, ...]:
    """Without the NICs of its pod. `pooled` are the members of the pools that it picks from."""
    if not (container.devices or container.hints or request.devices):
        return ()
    # A container that is found running has in its spec what was picked for it.
    numbers = {member.device.number for member in pooled}

    def located(nodes: Iterable[DeviceNode], source: str) -> list[Site]:
        sites = (locator.site(node) for node in nodes if node[1:] not in numbers)
        return [site._replace(source=source) for site in sites if site]

    hints = list(_hinted(container, lookup, locator)) if container.hints else []
    if container.privileged:
        given = []
        hints += located(_added_to_the_hosts(container), "its spec")
    else:
        given = located(container.devices, "its spec")
    given += located((DeviceNode(*device[:4]) for device in request.devices), "its devices setting")
    if not hints:
        return distinct(given)
    # The name of a CDI device says more than the node that it has put in the spec.
    cdi_sources = {hint.source for hint in container.hints if hint.kind == device_hints.CDI}
    named = {site.path: site.source for site in hints if site.source in cdi_sources}
    given = [site._replace(source=named.get(site.path, site.source)) for site in given]
    in_pools = {member.site.path for member in pooled}
    return distinct([*given, *(site._replace(hint=True) for site in hints if site.path not in in_pools)])


def with_nics(sites: tuple[Site, ...], request: Request, netns: str, locator: Locator) -> tuple[Site, ...]:
    if not (nics := locator.nics(netns)):
        return sites
    # They are the pod's, and a strict policy would hold each container to all of them at once.
    is_strict = request.numa in settings.STRICT and not request.pod_scoped
    hint = is_strict and len({nic.node for nic in nics}) > 1
    found = (nic._replace(source="its pod's network namespace", hint=hint) for nic in nics)
    return distinct([*sites, *found])


def distinct(sites: Iterable[Site]) -> tuple[Site, ...]:
    """One for each PCI function, which may have several nodes and names. A hint gives way to any other."""
    found: dict[object, Site] = {}
    for site in sorted(sites, key=lambda site: site.hint):
        found.setdefault(site.path or site.name, site)
    return tuple(found.values())


def _added_to_the_hosts(container: Container) -> list[DeviceNode]:
    """The nodes that a privileged container would have without its privilege.

    One cgroup rule allows it all devices. CDI then adds a rule for each of its nodes, and so does CRI-O for
    a device plugin's. containerd drops the rules of a device plugin's nodes, but lists those nodes twice.
    """
    counts = Counter(container.devices)
    return [node for node, count in counts.items() if count > 1 or node[1:] in container.device_rules]


def _hinted(container: Container, lookup: Lookup, locator: Locator) -> Iterator[Site]:
    hints = container.hints
    cdi = locator.cdi_nodes({hint.name for hint in hints if hint.kind == device_hints.CDI})
    gpu_names = {hint.name: hint.name for hint in hints if hint.kind == device_hints.GPU}
    for hint in hints:
        kind, _, name = hint.name.partition("=")
        # NVIDIA's runtime can make the spec of such a device by itself, and then there is no file.
        if kind.endswith(_NVIDIA_CDI_KIND) and hint.name not in cdi:
            gpu_names[hint.name] = device_hints.gpu_of(name)
    gpus = locator.gpus(set(gpu_names.values()))
    in_spec = {node.path: node for node in container.devices}

    def of_cdi_node(path: str, host_path: str) -> Site | None:
        if path in in_spec:
            return locator.site(in_spec[path])
        device = lookup(host_path)
        return locator.site(DeviceNode(*device[:4])) if device else None

    for hint in dict.fromkeys(hints):
        if hint.kind == device_hints.PCI:
            sites = [locator.function(hint.name)]
        elif hint.name in gpu_names:
            sites = [gpus.get(gpu_names[hint.name])]
        else:
            sites = [of_cdi_node(*paths) for paths in cdi.get(hint.name, {}).items()]
        yield from (site._replace(source=hint.source) for site in sites if site)
