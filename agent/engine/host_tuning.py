"""The part of a grant that a runtime cannot be asked for, applied to the host directly."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping

from agent import files
from agent.cgroups import partitions, paths, rt_runtime, shield, slices, v1
from agent.cgroups.partitions import Partition
from agent.cgroups.tree import CPUS, Tree
from agent.engine.event_log import EventLog
from agent.host import attributes, interrupts, irqbalance, power, systemd
from agent.host.attributes import Kind, Outcome
from agent.placement import own_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import tuning
from agent.state.undo import Undo
from agent.topology import cpulist, sysfs
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# The kubelet rewrites a pod's quota at a resize.
_POD_QUOTAS = Kind("pod quotas", theirs=True)
_OWN_FILES = Kind("containers' own", theirs=True, one_way=True)
_IRQBALANCE, _TIMER = Kind("irqbalance"), Kind("timer")
_MOST_REPAIRS = 1000

Stake = tuple[Grant, str]  # a container, and the setting that it goes without if a change fails

log = logging.getLogger(__name__)


class HostTuner:
    def __init__(self, host_root: str, run_dir: str, boot: str) -> None:
        self.tree = Tree(host_root)
        self.undo = Undo(run_dir, boot)
        self.failures: dict[str, str] = {}  # by container id, or by file where no one container is at stake
        self.repairs: list[str] = []  # since `reconcile` last showed them
        self.event_log = EventLog()
        self.slices_failed = False
        self._run_dir = run_dir
        self._steered: tuple[Mask, Mask] | None = None
        self._present: tuple[Machine | None, str] = None, ""
        self._failing: dict[str, str] = {}
        self._thorough = False

    def apply(self, pools: Pools, ledger: Ledger, *, thorough: bool = False) -> None:
        """A thorough run also looks at what should be right already."""
        self._failing, self._thorough = {}, thorough or bool(self.failures)
        tuned = [grant for grant in ledger.grants.pinned.values() if grant.request.tuned != tuning.NONE]
        started = [grant for grant in tuned if grant.phase == STARTED and self.tree.exists(grant.cgroup)]
        if self.tree.version:
            self._narrow_slices(pools, ledger)
            self._lift_quotas(ledger)
            self._separate(pools, ledger, [grant for grant in started if grant.request.tuning.private])
            self._allot_budgets([grant for grant in started if grant.request.tuning.realtime_budget])
        self._steer_interrupts(pools, ledger)
        self._set_power(pools, tuned)
        if self.tree.version:
            self._signal(_TIMER, systemd.TIMER_FILE, "on" if ledger.grants.pinned or self._failing else "")
        for key, why in self._failing.items() - self.failures.items():
            log.error("%s", describe(ledger, key, why))
        self.failures = self._failing

    def note_repair(self, what: str, grant: Grant | None = None) -> None:
        self.event_log.add("repaired", what, grant, level="warning")
        what = f"{grant.label}: {what}" if grant else what
        self.repairs = [*self.repairs[-_MOST_REPAIRS:], what]

    def _attempt(
        self, change: Callable[[], Outcome | None], stakes: Iterable[Stake], own: Mapping[str, Stake] = {}
    ) -> bool:
        """A failure keeps no other change from being made. `own` has the files that serve one container."""
        try:
            failures, repaired, unrestored = change() or Outcome({}, [])
        except OSError as error:
            why = f"bayplan cannot write {error.filename}: {error.strerror}"
            failures, repaired, unrestored = Outcome({str(error.filename): why}, [])
            stakes = [*stakes, *own.values()]
        self._failing |= unrestored
        for key, why in failures.items():
            if not (hit := [own[key]] if key in own else stakes):
                self._failing[key] = why
            for grant, name in hit:
                self._failing.setdefault(grant.id, f"{tuning.spelt(name)} cannot be set: {why}")
        for path in repaired:
            if not path.endswith(tuple(map(os.path.basename, power.ENDS))):
                self.note_repair(f"{path} had been changed, and was set again")
        return not (failures or unrestored)

    def _keep(self, kind: Kind, wanted: Mapping[str, str]) -> Callable[[], Outcome]:
        return lambda: attributes.converge(self.undo, kind, wanted, thorough=self._thorough)

    def _cpusets(self, name: str, machine: Machine) -> Kind:
        if not self.undo.of(name):
            return Kind(name)
        if self._thorough or self._present[0] is not machine:
            self._present = machine, cpulist.render(sysfs.present(self.tree.host_root))
        return Kind(name, blank=self._present[1])

    def _narrow_slices(self, pools: Pools, ledger: Ledger) -> None:
        # A slice that is no longer relied on may still hold containers that have not had their update.
        kind = self._cpusets("slices", pools.machine)
        lists = dict.fromkeys(self.tree.file(cgroup, CPUS) for cgroup in ledger.node_state.slices)
        lists |= dict.fromkeys(attributes.in_force(self.undo, kind))
        wanted = slices.wanted(self.undo, kind, lists, pools.machine.online, ledger.grants.held)
        if not self._attempt(self._keep(kind, wanted), ()) and wanted:
            self.slices_failed = True

    def _lift_quotas(self, ledger: Ledger) -> None:
        pinned, file = ledger.grants.pinned.values(), self.tree.file
        quota, lifted = self.tree.quota_file, "max" if self.tree.version == 2 else "-1"
        pods = {file(grant.pod_cgroup, quota): lifted for grant in pinned if grant.pod_cgroup}
        # Neither a hook nor, under crun, an update can have the runtime lift a container's own.
        layers = (
            layer for grant in pinned if grant.phase == STARTED for layer in self.tree.layers(grant.cgroup)
        )
        own = {file(layer, quota): lifted for layer in layers}
        if self.tree.version == 1:  # where pages follow a change of memory nodes only if told to
            placed = (grant for grants in ledger.grants.placed.values() for grant in grants.values())
            own |= {file(g.cgroup, v1.MIGRATE): "1" for g in placed if g.cgroup and g.phase == STARTED}
        self._attempt(self._keep(_POD_QUOTAS, pods), ())
        self._attempt(self._keep(_OWN_FILES, own), ())

    def _separate(self, pools: Pools, ledger: Ledger, grants: list[Grant]) -> None:
        """Takes CPUs from the host's processes and from the scheduler's common domain."""
        tree, undo, online = self.tree, self.undo, pools.machine.online
        wanted, stakes = {}, {}
        taken = 0  # by other means than a partition
        for grant in grants:
            if not (cpus := own_cpus.running(pools, grant)):
                continue
            # In a resize the runtime moves the container and its sidecars after the reply. A partition must
            # not overlap a sidecar's cpuset, so it shrinks before that and grows afterwards.
            cpus, balanced = cpus & tree.mask(grant.cgroup, CPUS) or cpus, grant.request.tuning.load_balancing
            stakes[grant.cgroup] = grant, "host_processes" if balanced else "load_balancing"
            taken |= grant.placement.hidden & online  # a partition's workload would run on all its CPUs
            # The kernel lets boot-isolated CPUs join no other kind of partition.
            state = partitions.ROOT if balanced and not cpus & pools.isolated else partitions.ISOLATED
            if tree.version == 1 or partitions.available(tree, grant.cgroup):
                wanted[grant.cgroup] = Partition(cpus, state)
            elif not balanced and cpus & ~pools.isolated:
                self._failing[grant.id] = f"load-balancing cannot be set: {partitions.UNAVAILABLE}"
            if not partitions.available(tree, grant.cgroup):
                taken |= cpus
        if tree.version == 1:
            theirs = (
                g.cpus for g in ledger.grants.pinned.values() if "load_balancing" in g.request.left_to_runtime
            )
            taken |= cpulist.union(theirs) if taken else 0
            self._clear_flags(
                online, taken, [it.cpus for it in wanted.values() if it.state == partitions.ROOT], stakes
            )
        else:
            refuge = pools.shared(ledger.grants.held)
            self._attempt(lambda: partitions.converge(tree, undo, wanted, refuge), (), stakes)
        kind = self._cpusets("shield", pools.machine)
        pinned = ledger.grants.pinned.values()
        spared = {"/kubepods", "/kubepods.slice", *(paths.lineage(g.cgroup)[0] for g in pinned if g.cgroup)}
        self._attempt(lambda: shield.narrow(tree, undo, kind, online, taken, spared), stakes.values())

    def _clear_flags(
        self, online: Mask, taken: Mask, own_domains: list[Mask], stakes: Mapping[str, Stake]
    ) -> None:
        """The cover must be there whenever the root's flag is clear, or nothing would be balanced."""
        tree, undo = self.tree, self.undo
        if self._attempt(lambda: shield.cover(tree, undo, online, taken), stakes.values()) or not taken:
            flags = self._keep(v1.FLAGS, v1.flags(tree, taken, own_domains))
            if self._attempt(flags, stakes.values()) and not taken:
                self._attempt(lambda: shield.uncover(tree, undo), ())

    def _allot_budgets(self, grants: list[Grant]) -> None:
        shares = {grant.cgroup: grant.request.tuning.realtime_budget for grant in grants}
        wanted = rt_runtime.wanted(self.tree, self.undo, shares)
        self._attempt(self._keep(rt_runtime.KIND, wanted), [(grant, "realtime_budget") for grant in grants])

    def _steer_interrupts(self, pools: Pools, ledger: Ledger) -> None:
        root, grants = self.tree.host_root, ledger.grants.pinned.values()
        steering = [grant for grant in grants if grant.request.tuned.interrupts != tuning.ON]
        banned = cpulist.union(own_cpus.free_of_interrupts(pools, grant) for grant in steering)
        refuge = own_cpus.for_interrupts(pools, ledger) if banned else 0
        # bayplan's list overrides the one that CRI-O keeps, so it has to cover CRI-O's containers too.
        spared = banned and cpulist.union(own_cpus.free_of_interrupts(pools, grant) for grant in grants)
        stakes = [(grant, "interrupts") for grant in steering]
        text = irqbalance.environment(root, spared) if spared else ""
        self._signal(_IRQBALANCE, systemd.IRQBALANCE_FILE, text, stakes)
        if self._thorough or self._steered != (banned, refuge):  # there may be thousands of files
            self._steered = banned, refuge
            self._attempt(
                lambda: self._keep(interrupts.KIND, interrupts.wanted(root, self.undo, banned, refuge))(),
                stakes,
            )

    def _set_power(self, pools: Pools, grants: list[Grant]) -> None:
        wanted, stakes = {}, {}
        for grant in grants:
            cpus = own_cpus.running(pools, grant), grant.cpus & pools.machine.online
            for path, (name, value) in power.wanted(self.tree.host_root, grant.request.tuning, *cpus).items():
                wanted[path], stakes[path] = value, (grant, name)
        self._attempt(self._keep(power.KIND, wanted), (), stakes)

    def _signal(self, kind: Kind, name: str, text: str, stakes: Iterable[Stake] = ()) -> None:
        """Keeps a file of the run directory that systemd acts on, as it keeps the kernel's."""
        path = os.path.join(self._run_dir, name)

        def change() -> Outcome:
            if text and path not in self.undo.records:
                files.replace(path, "")
            return self._keep(kind, {path: text} if text else {})()

        self._attempt(change, stakes)


def describe(ledger: Ledger, key: str, why: str) -> str:
    grant = ledger.grants.rows.get(key)
    return f"{grant.label}: {why}" if grant else why
