"""The part of a grant that a runtime cannot be asked for, applied to the host directly."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from agent import files
from agent.cgroups import partitions, paths, quotas, rt_runtime, shield, slices, v1
from agent.cgroups.partitions import Partition
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.engine import exec_cpus, quota_files, virtual_pods
from agent.host import (
    attributes,
    interrupts,
    irqbalance,
    kernel,
    kernel_threads,
    kernel_work,
    power,
    systemd,
    workqueues,
)
from agent.host.attributes import Kind, Outcome
from agent.host.writer import HostWriter
from agent.placement import own_cpus
from agent.placement.groups import Plan, TunedPool
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import settings, tuning
from agent.problem import Problem, Reason
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

OWN_FILES = Kind("containers' own", other_writer=True, never_restored=True)
_IRQBALANCE = Kind("irqbalance")
_TIMER = "timer"  # a kind of undo record that release 0.1.0 leaves, and that has nothing to put back
_VIRTUAL_CPUS, _VIRTUAL_MEMS = "virtual pods", "virtual pods' memory"
_SLICES = "slices"
_KINDS_WITHOUT_TUNING = {_SLICES, _VIRTUAL_CPUS, _VIRTUAL_MEMS, quotas.OF_PODS.name, OWN_FILES.name}

Affected = tuple[Grant, str]  # a container, and the setting that it goes without if a change fails

log = logging.getLogger(__name__)


class HostTuner:
    def __init__(
        self, tree: Tree, writer: HostWriter, run_dir: str, on_repair: Callable[[str], None]
    ) -> None:
        self._tree, self._writer, self._undo = tree, writer, writer.undo
        self._run_dir, self._on_repair = run_dir, on_repair
        self.failures: dict[str, str] = {}  # by container id, or by file where it is for no one container
        self.slices_failed = False
        self.unmoved_interrupts: dict[int, int] = {}  # the errno, by the interrupt's number
        self._steered: tuple[Mask, Mask] | None = None
        self._free_of_work: Mask | None = None
        self._threads_moved: Mask | None = None  # the CPUs that were withheld from them at that time
        self._every_cpu: tuple[Machine | None, str] = None, ""
        self._failing: dict[str, str] = {}
        self._failing_settings: set[tuple[str, str]] = set()  # each with its container's id
        self._verify = self._had_tuned = False
        self._tuned_pools: list[TunedPool] = []

    def apply(self, plan: Plan, ledger: Ledger, *, verify: bool = False) -> None:
        """`verify` also looks at what should be right already."""
        self._failing, self._verify = {}, verify or bool(self.failures)
        self._failing_settings.clear()
        if self._tree.version:
            self._narrow_slices(plan)
            self._confine_virtual_pods(plan, ledger)
            self._set_quotas(ledger)
        tuned = [grant for grant in ledger.grants.pinned.values() if grant.tuning != tuning.NONE]
        self._tuned_pools = plan.tuned_pools()
        any_tuned = bool(tuned or self._tuned_pools)
        if any_tuned or self._had_tuned or self._verify or self._undo.kinds - _KINDS_WITHOUT_TUNING:
            self._tune(plan.pools, ledger, tuned)
        self._had_tuned = any_tuned
        for key, why in self._failing.items() - self.failures.items():
            log.error("%s", failure_as_problem(ledger, key, why).sentence)
        self.failures = self._failing

    def _tune(self, pools: Pools, ledger: Ledger, tuned: list[Grant]) -> None:
        """Sets what these containers' settings ask of the host, and puts back what none of them needs."""
        started = [grant for grant in tuned if grant.phase == STARTED and self._tree.exists(grant.cgroup)]
        without_work = [it for it in tuned if not it.tuning.kernel_work]
        self._move_kernel_work(pools, ledger, without_work)
        if self._tree.version:
            self._isolate(pools, ledger, [grant for grant in started if grant.tuning.private])
            self._set_realtime_budgets([grant for grant in started if grant.tuning.realtime_budget])
        self._move_kernel_threads(pools, ledger, without_work)  # again, if partitions have changed
        self._steer_interrupts(pools, ledger)
        self._set_power(pools, tuned)
        self._tell_wrapper(pools, ledger)
        self._attempt(lambda: self._undo.write(dict.fromkeys(self._undo.of(_TIMER))), ())

    def _attempt(
        self,
        change: Callable[[], Outcome | None],
        affected: Iterable[Affected],
        own: Mapping[str, Affected] = {},
    ) -> bool:
        """A failure keeps no other change from being made. `own` has the files that serve one container."""
        try:
            failures, repaired, unrestored, _ = change() or Outcome({}, [])
        except OSError as error:
            why = f"bayplan cannot write {error.filename}: {error.strerror}"
            failures, repaired, unrestored, _ = Outcome({str(error.filename): why}, [])
            affected = [*affected, *own.values()]
        self._failing |= unrestored
        for key, why in failures.items():
            hit = [own[key]] if key in own else affected
            if not hit:
                self._failing[key] = why
            for grant, name in hit:
                self._note_failure(grant, name, why)
        for path in repaired:
            if not path.endswith(tuple(map(os.path.basename, power.ENDS))):
                self._on_repair(f"{path} had been changed, and was set again")
        return not (failures or unrestored)

    def _note_failure(self, grant: Grant, name: str, why: str) -> None:
        """Keeps the first failure of each of a container's settings."""
        if (grant.id, name) in self._failing_settings:
            return
        self._failing_settings.add((grant.id, name))
        earlier = f"{self._failing[grant.id]}; " if grant.id in self._failing else ""
        self._failing[grant.id] = f"{earlier}{settings.public_name(name)} cannot be set: {why}"

    def _keep(self, kind: Kind, wanted: Mapping[str, str]) -> Callable[[], Outcome]:
        return lambda: attributes.converge(self._writer, kind, wanted, verify=self._verify)

    def _cpusets(self, name: str, machine: Machine) -> Kind:
        if not self._undo.of(name):
            return Kind(name)
        if self._verify or self._every_cpu[0] is not machine:
            self._every_cpu = machine, cpulist.render(kernel.possible_cpus(self._tree.host_root))
        return Kind(name, blank=self._every_cpu[1])

    def _narrow_slices(self, plan: Plan) -> None:
        # A slice that is no longer relied on may still hold containers that have not had their update.
        kind = self._cpusets(_SLICES, plan.pools.machine)
        lists = dict.fromkeys(self._tree.file(cgroup, CPUS) for cgroup in plan.slices)
        lists |= dict.fromkeys(attributes.in_force(self._undo, kind))
        wanted = slices.wanted(self._undo, kind, lists, plan.pools.machine.online, plan.off_slices)
        if not self._attempt(self._keep(kind, wanted), ()) and wanted:
            self.slices_failed = True

    def _confine_virtual_pods(self, plan: Plan, ledger: Ledger) -> None:
        if not (ledger.grants.virtual or self._undo.of(_VIRTUAL_CPUS) or self._undo.of(_VIRTUAL_MEMS)):
            return
        machine = plan.pools.machine
        kinds = {
            CPUS: self._cpusets(_VIRTUAL_CPUS, machine),
            MEMS: Kind(_VIRTUAL_MEMS, blank=cpulist.render(machine.memory_nodes)),
        }
        for name, kind in kinds.items():
            in_force = attributes.in_force(self._undo, kind)
            wanted = virtual_pods.wanted(self._tree, plan, ledger, name, in_force)
            steps = [virtual_pods.with_present(wanted), wanted] if self._tree.version == 1 else [wanted]
            for values in steps:
                texts = {path: cpulist.render(mask) for path, mask in values.items()}
                self._attempt(self._keep(kind, texts), ())

    def _set_quotas(self, ledger: Ledger) -> None:
        file = self._tree.file
        pods, own = quota_files.of_pods(self._tree, ledger), quota_files.of_containers(self._tree, ledger)
        if self._tree.version == 1:  # where pages follow a change of memory nodes only if told to
            placed = (grant for grants in ledger.grants.placed.values() for grant in grants.values())
            own |= {file(g.cgroup, v1.MIGRATE): "1" for g in placed if g.cgroup and g.phase == STARTED}
        self._attempt(self._keep(quotas.OF_PODS, pods), ())
        self._attempt(self._keep(OWN_FILES, own), ())

    def _isolate(self, pools: Pools, ledger: Ledger, grants: list[Grant]) -> None:
        """Takes CPUs from the host's processes and from the scheduler's common domain."""
        tree, writer, online = self._tree, self._writer, pools.machine.online
        wanted, shielded, affected = self._wanted_isolation(pools, grants)
        pinned = ledger.grants.pinned.values()
        crios = {g.cgroup: g.cpus for g in pinned if "load_balancing" in g.request.left_to_runtime}
        if shielded:
            # With these CPUs, the host's cpuset would balance them on v1, and can block a partition on v2.
            shielded |= cpulist.union([*crios.values(), *(it.cpus for it in wanted.values())])
        if tree.version == 1:
            own_domains = [it.cpus for it in wanted.values() if it.state == partitions.ROOT]
            self._clear_flags(online, shielded, own_domains, affected)
        kind = self._cpusets("shield", pools.machine)
        spared = {"/kubepods", "/kubepods.slice"}
        spared |= {paths.kubepods(g.cgroup) or paths.lineage(g.cgroup)[0] for g in pinned if g.cgroup}
        self._attempt(lambda: shield.narrow(tree, writer, kind, online, shielded, spared), affected.values())
        if tree.version == 2:
            shared, free = pools.shared(ledger.taken), self._free_of_work or 0
            change = partial(partitions.converge, tree, writer, wanted, shared, crios, free)
            self._attempt(change, (), affected)

    def _wanted_isolation(
        self, pools: Pools, grants: list[Grant]
    ) -> tuple[dict[str, Partition], Mask, dict[str, Affected]]:
        """The partitions by cgroup, the CPUs to take from the host by other means, and who each is for."""
        tree, wanted, shielded, affected = self._tree, {}, 0, {}
        for grant in grants:
            running, balanced = own_cpus.running(pools, grant), grant.tuning.load_balancing
            if not running:
                continue
            # In a resize the runtime moves the container and its sidecars after the reply. A partition must
            # not overlap a sidecar's cpuset, so it shrinks before that and grows afterwards.
            arrived = running & tree.mask(grant.cgroup, CPUS)
            cpus = arrived or running
            affected[grant.cgroup] = grant, "host_processes" if balanced else "load_balancing"
            # A partition's workload would run on all its CPUs, so the idle ones stay outside it.
            shielded |= grant.placement.idle_siblings & pools.machine.online
            # The kernel lets boot-isolated CPUs join no other kind of partition.
            state = partitions.ROOT if balanced and not cpus & pools.isolated else partitions.ISOLATED
            has_partitions = partitions.available(tree, grant.cgroup)
            if tree.version == 1 or has_partitions:
                wanted[grant.cgroup] = Partition(cpus, state)
            elif not balanced and cpus & ~pools.isolated:
                self._note_failure(grant, "load_balancing", partitions.UNAVAILABLE)
            if not has_partitions:
                shielded |= cpus
        return wanted, shielded, affected

    def _clear_flags(
        self, online: Mask, shielded: Mask, own_domains: list[Mask], affected: Mapping[str, Affected]
    ) -> None:
        """The host's cpuset must be there while the root's flag is clear, or nothing would be balanced."""
        tree, writer, containers = self._tree, self._writer, affected.values()
        kept = self._attempt(lambda: shield.keep_host_cpuset(tree, writer, online, shielded), containers)
        if shielded and not kept:
            return
        flags_set = self._attempt(self._keep(v1.FLAGS, v1.flags(tree, shielded, own_domains)), containers)
        if flags_set and not shielded:
            self._attempt(lambda: shield.remove_host_cpuset(tree, writer), ())

    def _set_realtime_budgets(self, grants: list[Grant]) -> None:
        shares = {grant.cgroup: grant.tuning.realtime_budget for grant in grants}
        wanted = rt_runtime.wanted(self._tree, self._undo, shares)
        self._attempt(self._keep(rt_runtime.KIND, wanted), [(grant, "realtime_budget") for grant in grants])

    def _steer_interrupts(self, pools: Pools, ledger: Ledger) -> None:
        root, grants = self._tree.host_root, ledger.grants.pinned.values()
        steering = [grant for grant in grants if grant.request.tuned.interrupts != tuning.ON]
        banned = cpulist.union(own_cpus.free_of_interrupts(pools, grant) for grant in steering)
        banned |= cpulist.union(it.cpus for it in self._tuned_pools if it.tuning.interrupts != tuning.ON)
        target = own_cpus.for_host_work(pools, ledger) if banned else 0
        # bayplan's list overrides the one that CRI-O keeps, so it has to cover CRI-O's containers too.
        spared = cpulist.union(own_cpus.free_of_interrupts(pools, grant) for grant in grants) if banned else 0
        affected = [(grant, "interrupts") for grant in steering]
        text = irqbalance.environment(root, spared | banned) if banned else ""
        self._keep_for_systemd(_IRQBALANCE, systemd.IRQBALANCE_FILE, text, affected)

        def steer() -> Outcome:
            online = pools.machine.online
            outcome, self.unmoved_interrupts = interrupts.steer(self._writer, root, banned, target, online)
            return outcome

        if self._verify or self._steered != (banned, target):  # there may be thousands of files
            self._steered = banned, target
            self._attempt(steer, affected)

    def _move_kernel_work(self, pools: Pools, ledger: Ledger, grants: list[Grant]) -> None:
        banned = cpulist.union(grant.cpus for grant in grants)
        banned |= cpulist.union(it.cpus for it in self._tuned_pools if not it.tuning.kernel_work)
        if banned == self._free_of_work and not self._verify:  # there may be hundreds of queues
            return
        self._free_of_work, self._threads_moved = banned, None
        writer, root, online = self._writer, self._tree.host_root, pools.machine.online
        shared, fallback = pools.shared(ledger.taken), own_cpus.for_host_work(pools, ledger)
        fallback = fallback & ~pools.machine.tickless or fallback  # which the kernel drops from an RPS mask
        affected = [(grant, "kernel_work") for grant in grants]
        self._attempt(lambda: Outcome({}, workqueues.keep_off(writer, root, banned, shared)), affected)
        self._attempt(lambda: kernel_work.narrow_masks(writer, root, banned, fallback, online), affected)
        self._move_kernel_threads(pools, ledger, grants)

    def _move_kernel_threads(self, pools: Pools, ledger: Ledger, grants: list[Grant]) -> None:
        """There may be thousands, so only if something has changed for them."""
        if not (self._free_of_work or kernel_threads.KIND in self._undo.kinds):
            return
        tree, root, machine = self._tree, self._tree.host_root, pools.machine
        withheld = shield.kept_from_root_threads(tree, machine.online)
        if self._threads_moved == withheld:
            return
        self._threads_moved = withheld
        cpus = kernel_threads.Cpus(
            banned=self._free_of_work or 0,
            fallback=own_cpus.for_host_work(pools, ledger),
            shared=pools.shared(ledger.taken),
            offline=kernel.possible_cpus(root) & ~machine.online,
            withheld=withheld,
            nodes=tuple(node.cpus for node in machine.nodes.values()),
        )
        move = partial(kernel_threads.keep_off, self._writer, root, partial(shield.root_threads, tree), cpus)
        self._attempt(lambda: Outcome({}, move()), [(grant, "kernel_work") for grant in grants])

    def _tell_wrapper(self, pools: Pools, ledger: Ledger) -> None:
        grants = list(filter(exec_cpus.asks, ledger.grants.on_exclusive_cpus()))
        for grant in grants:
            write = partial(exec_cpus.write_file, self._run_dir, self._tree, pools, ledger, grant)
            self._attempt(write, [(grant, "exec_cpus")])
        self._attempt(lambda: exec_cpus.remove_files(self._run_dir, {grant.id for grant in grants}), ())

    def _set_power(self, pools: Pools, grants: list[Grant]) -> None:
        wanted, affected = {}, {}
        for grant in grants:
            running, online = own_cpus.running(pools, grant), grant.cpus & pools.machine.online
            values = power.wanted(self._tree.host_root, grant.tuning, running, online)
            for path, (name, value) in values.items():
                wanted[path], affected[path] = value, (grant, name)
        for pool in self._tuned_pools:
            root, clocked = self._tree.host_root, pool.cpus
            if found := power.obstacle(root, pool.tuning, pool.cpus, is_pool=True):
                name = settings.public_name(found[0])
                self._failing[f"pool {pool.name}"] = f"{name} cannot be set for pool {pool.name}: {found[1]}"
                # If it has had to give up part of a core, its other CPUs keep their settings.
                clocked = power.with_own_clocks(root, pool.cpus)
                if power.obstacle(root, pool.tuning, clocked):
                    continue
            values = power.wanted(root, pool.tuning, pool.cpus, clocked)
            wanted |= {path: value for path, (_, value) in values.items()}
        self._attempt(self._keep(power.KIND, wanted), (), affected)

    def _keep_for_systemd(self, kind: Kind, name: str, text: str, affected: Iterable[Affected] = ()) -> None:
        """Keeps a file of the run directory that systemd acts on, as it keeps the kernel's."""
        path = os.path.join(self._run_dir, name)

        def change() -> Outcome:
            if text and path not in self._undo.records:
                files.replace(path, "")
            return self._keep(kind, {path: text} if text else {})()

        self._attempt(change, affected)


def failure_as_problem(ledger: Ledger, key: str, why: str) -> Problem:
    grant = ledger.grants.rows.get(key)
    remedy = "remove what is in the way, and run `bayplan reconcile`"
    return Problem(Reason.HOST_WRITE_FAILED, why, remedy, grant.label if grant else "")
