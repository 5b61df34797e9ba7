"""What a decision reads: the configuration, the machine and the time, as they are at this moment."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property, lru_cache

from agent import files
from agent.cgroups import ancestors, sizes
from agent.cgroups.tree import CPUS, Tree
from agent.config_files import Source
from agent.hooks import resource_requests, sandboxes
from agent.host import attributes, device_nodes, kernel, kubelet, nri_plugins
from agent.host.locator import HostLocator
from agent.placement.pools import Pools
from agent.policy import peer_warnings, resolve, resources
from agent.policy.config import Config
from agent.policy.devices import Device
from agent.policy.request import Request
from agent.policy.values import matches
from agent.state import transaction
from agent.state.clock import Clock
from agent.state.undo import Undo
from agent.topology import available, cpulist, sysfs
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine, huge_pages
from agent.workload import Container, Pod, Runtime, Size

log = logging.getLogger(__name__)


class Mode(StrEnum):
    APPLY = "apply"
    OBSERVE = "observe"  # decides, and tells nobody
    SIMULATE = "simulate"  # decides and replies, for containers that do not exist


class Environment:
    has_host = True  # false where the machine is only described, so that no setting can be checked against it

    def __init__(self, source: Source, mode: Mode | None = None, doors: Sequence[str] = ()) -> None:
        """The mode is the configuration's unless one is given, and stays for as long as this object does.

        `doors` are for the preview of an installation.
        """
        self._doors = doors
        self.source, self.paths, self.root = source, source.paths, source.paths.host_root
        self.config: Config = source.current()
        self.mode = mode or Mode(self.config.agent.mode)
        self.run_dir = self.paths.run_dir  # for this mode's own files
        if self.mode is Mode.OBSERVE:
            self.run_dir = transaction.observing_dir(self.run_dir)
        self.boot = kernel.boot_id(self.root)
        self.clock = Clock(self.run_dir, self.boot)
        self.tree = Tree(self.root)
        self._probe_sandbox = lru_cache(maxsize=1024)(self._shows_virtual)
        self.locator = HostLocator(self.root)
        self.other_plugins = nri_plugins.Watch(self.paths)
        self._requests = resource_requests.Reader()
        self.pools = self._pools(self._machine())

    @property
    def applies(self) -> bool:
        return self.mode is Mode.APPLY

    def doors(self) -> Sequence[str]:
        """The installed ones. `bayplan serve` needs no installation, and has NRI."""
        return self._doors or (files.read(self.root.rstrip("/") + files.INSTALLED_DOORS) or "nri").split()

    def now(self) -> float:
        """For all that is stored or waited for. `clock.wall_time` makes it fit to show."""
        return self.clock.now()

    @cached_property
    def undo(self) -> Undo:
        """What bayplan has changed on the host."""
        return Undo(self.run_dir, self.boot)

    def refresh(self, *, memory: bool = False) -> None:
        """`memory` is for huge pages, which come and go without a CPU doing so."""
        config, machine = self.source.current(), self.pools.machine
        if memory or sysfs.online(self.root) != machine.online or self._gpu_memory_has_changed():
            machine = self._machine()
        if config is not self.config or machine is not self.pools.machine:
            self.config = config
            self.pools = self._pools(machine)

    @cached_property
    def page_sizes(self) -> list[str]:
        """Every kind of huge page that the kernel has, whether or not any are set aside."""
        names = files.names(os.path.join(self.root, "sys/kernel/mm/hugepages"))
        found = filter(None, (re.fullmatch(r"hugepages-([0-9]+)kB", name) for name in names))
        return [huge_pages(int(match[1]) << 10) for match in found]

    @cached_property
    def memory_kept_free(self) -> int:
        return available.kept_free(self.root)

    def with_pod_huge_pages(self, container: Container) -> Container:
        pod = container.pod
        pages = sizes.huge_page_limits(self.tree, pod.cgroup, self.page_sizes) if pod.guaranteed else {}
        if not pages:
            return container
        pod = pod._replace(total=pod.total.updated(Size(0, pages)))
        return container._replace(pod=pod)

    def with_resources(self, container: Container, *, always: bool = False) -> Container:
        """Only a node that offers extended resources looks for requests, unless it is to do so `always`."""
        if not ((always or resources.are_offered(self.config)) and self.has_host):
            return container
        return container._replace(resources=self.resource_requests(container.pod.uid, container.name))

    def resource_requests(self, uid: str, container: str) -> Mapping[str, str]:
        return self.resource_requests_of_pod(uid).get(container, {})

    def resource_requests_of_pod(self, uid: str) -> Mapping[str, Mapping[str, str]]:
        return self._requests.of_pod(self.request_files(), uid)

    def published_requests(self) -> Mapping[str, Mapping[str, Mapping[str, str]]]:
        return self._requests.read(resource_requests.publisher_file(self.paths.run_dir))

    def request_files(self) -> list[str]:
        return [resource_requests.publisher_file(self.paths.run_dir), *self.kubelet_files()]

    def kubelet_files(self) -> list[str]:
        root_dir = self.source.kubelet.current().root_dir
        return resource_requests.kubelet_files(kubelet.below(self.root, root_dir))

    def is_virtual(self, pod: Pod) -> bool:
        """A handler of any name may be gVisor or Kata, so the node is asked too, once for each sandbox."""
        if not pod.cgroup:  # outside a pod, a sandbox runs in its container's cgroup
            return False
        named = pod.runtime_handler and matches(pod.runtime_handler, self.config.tuning.virtual_handlers)
        return bool(named) or self._probe_sandbox(pod.sandbox, pod.cgroup, pod.pid)

    def _shows_virtual(self, sandbox: str, pod_cgroup: str, pid: int) -> bool:
        """Where the runtime names no process, one is looked for in the pod's cgroup and in the sandbox's."""
        pids = [pid]
        if not pid and self.tree.version:
            own = [cgroup for cgroup in self.tree.children(pod_cgroup) if sandbox in cgroup]
            for cgroup in pod_cgroup, *own:
                pids += self.tree.threads(cgroup, below=False)[:1]
        return any(sandboxes.is_virtual(self.root, sandbox, each) for each in pids)

    def request(self, container: Container, runtime: Runtime) -> Request:
        runtime = container.runtime or runtime
        request = resolve.resolve(container, self.config, runtime, self, locator=self.locator)
        if (request.notes or request.unmet) and self.mode is not Mode.SIMULATE:
            for note in peer_warnings.notes(container, runtime, self.config, request.profile):
                log.warning("%s: %s", container.label, note)
        return request

    def device(self, path: str) -> Device | None:
        return device_nodes.lookup(self.root, path)

    def nr_open(self) -> int:
        return kernel.nr_open(self.root)

    def _gpu_memory_has_changed(self) -> bool:
        """A container may be created before udev has reported a GPU's memory."""
        return (
            bool(self.pools.machine.possible_gpu_nodes) and sysfs.with_memory(self.root) != self._with_memory
        )

    def _pools(self, machine: Machine) -> Pools:
        return Pools.configured(machine, self.config).within(self._cpus_of_pods())

    def _cpus_of_pods(self) -> Mask:
        """What another program has set for all pods on cgroup v2, as with AllowedCPUs=. Empty if none has."""
        for cgroup in ("/kubepods.slice", "/kubepods") if self.tree.version == 2 else ():
            if self.tree.mask(cgroup, CPUS):
                path = self.tree.file(cgroup, CPUS)
                return cpulist.parse(attributes.original(self.undo, ancestors.kind(self.tree), path) or "")
        return 0

    def _machine(self) -> Machine:
        self._with_memory = sysfs.with_memory(self.root)
        machine = sysfs.read(self.root)
        for warning in machine.warnings:
            log.warning("%s", warning)
        return machine
