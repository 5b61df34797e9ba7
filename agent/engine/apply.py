"""The apply step: every change that the engine makes to the host."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.cgroups import device_rules, paths, v1
from agent.cgroups.tree import CPUS, MEMS
from agent.engine import exec_cpus, kernel_cpusets
from agent.engine.event_log import EventLog
from agent.engine.host_tuning import HostTuner
from agent.engine.pending_updates import ContainerUpdate
from agent.environment import Environment
from agent.host import attributes, systemd
from agent.host.writer import HostWriter
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.state.undo import Record
from agent.topology import cpulist

log = logging.getLogger(__name__)


class SystemdChange(NamedTuple):
    """A file that has been written, and that systemd would revert or has to act on."""

    writer: HostWriter
    path: str
    record: Record
    withheld: bool = False  # systemd would also apply the unit's device rules, which lack its GPUs

    @property
    def restarts_irqbalance(self) -> bool:
        return self.path.endswith(systemd.IRQBALANCE_FILE) and bool(self.record.value)

    @property
    def has_ended(self) -> bool:
        """Its cgroup has gone. Under a stream of short pods, a thread for each would fall behind for good."""
        return not os.path.exists(self.path)

    def send(self) -> None:
        """Blocks, so run it in a thread. Raises OSError."""
        if not self.withheld:
            attributes.tell_systemd(self.writer, self.path, self.record)

    def note_sent(self) -> None:
        """Raises OSError."""
        attributes.note_systemd_told(self.writer, self.path, self.record)


class Applier:
    """Changes nothing, and has no `HostWriter` to do it with. Only an agent in apply mode has another."""

    @property
    def can_narrow_slices(self) -> bool:
        return False

    @property
    def failures(self) -> Mapping[str, str]:
        """Why a write has failed: by container id, or by file where it is for no one container."""
        return {}

    @property
    def unmoved_interrupts(self) -> Mapping[int, int]:
        """The errno for each interrupt that the kernel has refused to move, by its number."""
        return {}

    def converge(self, plan: Plan, *, verify: bool) -> None:
        """Sets all that a runtime cannot be asked for, and puts back what no grant needs any more."""

    def write_cpusets(self, updates: Sequence[ContainerUpdate]) -> None:
        """Moves containers at once, without their runtime."""

    def widen_pod_cpusets(self, plan: Plan, grants: Iterable[Grant], *, all_pods: bool = False) -> None:
        """On cgroup v1, lets the runtime give these containers the CPUs that are theirs or may become so.

        `all_pods` adds those with no container now, whose next one may get its CPUs from the fallback.
        """

    def apply_for_hook(self, grant: Grant, update: ContainerUpdate, *, tell_systemd: bool) -> str:
        """Does what a hook cannot put in the spec. Returns how the cpuset still differs."""
        return ""

    def finish_start(self, plan: Plan, grant: Grant) -> str:
        """Returns why the container must not run, if it lacks any tuning that it asked for."""
        return ""

    def set_realtime(self, grant: Grant) -> str:
        """Returns what went wrong. The workload inherits the policy, and commands run later do not."""
        return ""

    def systemd_change(self, path: str) -> SystemdChange | None:
        """None if systemd knows of this file's value."""
        return None


def applier_for(environment: Environment, ledger: Ledger, event_log: EventLog) -> Applier:
    return _HostApplier(environment, ledger, event_log) if environment.applies else Applier()


class _HostApplier(Applier):
    def __init__(self, environment: Environment, ledger: Ledger, event_log: EventLog) -> None:
        self._ledger, self._tree, self._event_log = ledger, environment.tree, event_log
        self._environment = environment
        self._writer = HostWriter(environment.undo, environment.root)
        self._tuner = HostTuner(self._tree, self._writer, environment.run_dir, event_log.add_repair)

    @property
    def can_narrow_slices(self) -> bool:
        return not self._tuner.slices_failed

    @property
    def failures(self) -> Mapping[str, str]:
        return self._tuner.failures

    @property
    def unmoved_interrupts(self) -> Mapping[int, int]:
        return self._tuner.unmoved_interrupts

    def converge(self, plan: Plan, *, verify: bool) -> None:
        self._tuner.apply(plan, self._ledger, verify=verify)

    def write_cpusets(self, updates: Sequence[ContainerUpdate]) -> None:
        if not updates:
            return
        tree, rows = self._tree, self._ledger.grants.rows
        values = {
            tree.file(layer, name): cpulist.render(mask)
            for update in updates
            for container_id in update.ids
            if container_id in rows and not rows[container_id].virtual
            for layer in tree.layers(rows[container_id].cgroup)
            for name, mask in ((CPUS, update.cpus), (MEMS, update.mems))
            if mask and mask != tree.mask(layer, name)
        }
        if tree.version == 2:  # on v1, systemd leaves cpusets alone
            with contextlib.suppress(OSError):  # better moved until a reload than not at all
                attributes.queue_for_systemd(self._writer.undo, values)
        for path, value in values.items():
            try:
                self._writer.set_attribute(path, value)
            except OSError as error:
                if os.path.exists(path):
                    log.error("cannot write %s to %s: %s", value, path, error.strerror)

    def widen_pod_cpusets(self, plan: Plan, grants: Iterable[Grant], *, all_pods: bool = False) -> None:
        if self._tree.version != 1:
            return
        cgroups, needed = set(), plan.pools.ordinary
        for grant in grants:
            if "kubepods" in grant.pod_cgroup:
                cgroups.update(paths.lineage(grant.slice if grant.virtual else grant.pod_cgroup))
                needed |= plan.cpuset(grant)
        if all_pods:
            confined = self._writer.undo.records  # a virtual pod's cpuset is kept elsewhere
            tops = {paths.kubepods(cgroup) for cgroup in cgroups} - {""}
            others = (each for top in tops for each in v1.classes_and_pods(self._tree, top))
            cgroups.update(each for each in others if self._tree.file(each, CPUS) not in confined)
        for path in v1.widen(self._tree, self._writer, sorted(cgroups), needed):
            self._event_log.add_repair(f"{path} lacked what its containers need, and was widened")

    def apply_for_hook(self, grant: Grant, update: ContainerUpdate, *, tell_systemd: bool) -> str:
        self.write_cpusets([update])
        if difference := kernel_cpusets.difference(self._tree, grant, update):
            return difference
        device_rules.allow(self._tree, self._writer, grant, tell_systemd=tell_systemd)
        return ""

    def finish_start(self, plan: Plan, grant: Grant) -> str:
        tree, asked = self._tree, grant.request.tuned
        needs_cgroup = (asked.private or asked.realtime.policy) and tree.exists(grant.pod_cgroup)
        if needs_cgroup and not tree.exists(grant.cgroup):
            return f"it has no cgroup at {grant.cgroup} to tune; use a runtime class that makes one"
        is_crio = self._ledger.node_state.runtime.is_crio
        if failure := self.failures.get(grant.id):
            why = f"{failure}; look for another program that tunes its CPUs"
        elif problem := kernel_cpusets.missing_cpus(tree, plan.pools, grant):
            why = f"{problem.message}; {problem.remedy}"
        elif obstacle := exec_cpus.obstacle(self._environment, grant, under_crio=is_crio):
            why = f"exec-cpus is not possible: {obstacle}"
        else:
            why = self.set_realtime(grant)
        if why and is_crio:  # which only logs the refusal of a start
            error = self._writer.kill(tree.process_lists(grant.cgroup))
            if error:
                log.error("%s: cannot keep it from running: %s", grant.label, error)
        return why

    def set_realtime(self, grant: Grant) -> str:
        realtime = grant.request.tuned.realtime
        try:
            if realtime.policy and self._tree.exists(grant.cgroup):
                self._writer.set_realtime(self._tree.threads(grant.cgroup), realtime)
        except OSError as error:
            return f"realtime cannot be set: {error.strerror}; use a kernel without CONFIG_RT_GROUP_SCHED"
        return ""

    def systemd_change(self, path: str) -> SystemdChange | None:
        record = self._writer.undo.records.get(path)
        if record is None or record.systemd_knows:
            return None
        unit, grants = os.path.basename(os.path.dirname(path)), self._ledger.grants.rows.values()
        withheld = any(grant.gpus_by_hook and os.path.basename(grant.cgroup) == unit for grant in grants)
        return SystemdChange(self._writer, path, record, withheld)
