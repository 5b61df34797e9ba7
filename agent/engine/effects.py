"""The part of a grant that a runtime cannot be asked for, applied to the host directly."""

import contextlib
import logging
from collections.abc import Iterable

from agent import files
from agent.cgroups import hugetlb, partitions
from agent.cgroups.tree import Tree
from agent.errors import Refusal
from agent.host import attributes
from agent.placement.ledger import STARTED, Grant, Ledger
from agent.policy.request import Request
from agent.state.undo import Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container, Pod, Size

log = logging.getLogger(__name__)


class Effects:
    def __init__(self, host_root: str, run_dir: str, boot: str) -> None:
        self.tree = Tree(host_root)
        self.undo = Undo(run_dir, boot)
        self.failures: dict[str, str] = {}  # by container id, or by file where no one container is at stake

    def check(self, pod: Pod, request: Request) -> None:
        """Refuses what this host cannot honour, before anything is changed."""
        if not request.unbalanced or not self.tree.exists(pod.cgroup):
            return
        if why := partitions.obstacle(self.tree, pod.cgroup):
            raise Refusal(f"it asks for load balancing off, but {why}")

    def apply(self, ledger: Ledger, *, thorough: bool = False) -> None:
        if not self.tree.version:
            return
        pinned = ledger.grants.pinned.values()
        quota, lifted = ("cpu.max", "max") if self.tree.version == 2 else ("cpu.cfs_quota_us", "-1")
        wanted = {self.tree.file(grant.pod_cgroup, quota): lifted for grant in pinned if grant.pod_cgroup}
        # An update cannot lift a quota that crun has set on the container's scope.
        own = {self.tree.file(g.cgroup, quota): lifted for g in pinned if g.cgroup and g.phase == STARTED}
        unbalanced = [grant for grant in pinned if grant.request.unbalanced and grant.phase == STARTED]
        try:
            failures = attributes.converge(self.undo, wanted | own, thorough=thorough, one_way=own)
            failures |= self._isolate(unbalanced)
        except OSError as error:
            why = f"bayplan cannot write its undo records: {error}"
            failures = dict.fromkeys([grant.id for grant in unbalanced] or [""], why)
        for key, why in failures.items() - self.failures.items():
            log.error("%s", describe(ledger, key, why))
        self.failures = failures

    def _isolate(self, grants: list[Grant]) -> dict[str, str]:
        # In a resize the runtime moves the container and its sidecars after the reply. A partition must not
        # overlap a sidecar's cpuset, so it shrinks before that and grows afterwards.
        wanted = {
            grant.cgroup: grant.cpus & self.tree.mask(grant.cgroup, "cpuset.cpus") or grant.cpus
            for grant in grants
            if self.tree.exists(grant.cgroup)
        }
        failed = partitions.converge(self.tree, self.undo, wanted)
        return {grant.id: failed[grant.cgroup] for grant in grants if grant.cgroup in failed}

    def failure(self, grant: Grant) -> str:
        """Why a container that is starting does not have load balancing off, if it asked for that."""
        if (
            grant.request.unbalanced
            and self.tree.exists(grant.pod_cgroup)
            and not self.tree.exists(grant.cgroup)
        ):
            return f"it has no cgroup at {grant.cgroup}; use a runtime class that runs containers on the host"
        why = self.failures.get(grant.id)
        return f"{why}; look for another owner of its CPUs" if why else ""

    def observe(self, container: Container) -> Container:
        """The container with the kernel's word for its cpuset. A runtime's can be out of date."""
        cpus = self.tree.mask(container.cgroup, "cpuset.cpus")
        if not cpus or cpus == container.cpus:
            return container
        return container._replace(cpus=cpus, mems=self.tree.mask(container.cgroup, "cpuset.mems"))

    def with_pod_huge_pages(self, container: Container, kinds: Iterable[str]) -> Container:
        pod = container.pod
        if pod.guaranteed and (pages := hugetlb.limits(self.tree, pod.cgroup, kinds)):
            return container._replace(pod=pod._replace(total=pod.total.updated(Size(0, pages))))
        return container

    def confine(self, grant: Grant, cpus: Mask) -> None:
        """Moves a container at once. It lasts only until systemd or the runtime next writes the file."""
        if self.tree.version and grant.cgroup:
            with contextlib.suppress(OSError):
                files.set_attribute(self.tree.file(grant.cgroup, "cpuset.cpus"), cpulist.render(cpus))

    def kill(self, grant: Grant) -> None:
        try:
            files.set_attribute(self.tree.file(grant.cgroup, "cgroup.kill"), "1")
        except OSError as error:
            log.error("%s: cannot keep it from running: %s", grant.label, error)


def describe(ledger: Ledger, key: str, why: str) -> str:
    grant = ledger.grants.rows.get(key)
    return f"{grant.label}: load balancing is not off: {why}" if grant else why
