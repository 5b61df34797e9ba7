"""The ledger, its checkpoint and the host, changed together or not at all."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from agent.cgroups import slices
from agent.engine import cpusets, updates
from agent.engine.environment import Environment
from agent.engine.event_log import EventLog
from agent.engine.host_tuning import HostTuner
from agent.engine.placement_file import PlacementFiles
from agent.engine.updates import ContainerUpdate
from agent.errors import NoRoom, Refusal
from agent.host import kernel
from agent.placement import hotplug, lifecycle
from agent.placement.records import CREATED, PROVISIONAL, Grant, container_key
from agent.policy import tuning
from agent.state import modes
from agent.state.checkpoint import Checkpoint
from agent.workload import Container

log = logging.getLogger(__name__)


class Store:
    def __init__(self, environment: Environment) -> None:
        paths = environment.source.paths
        boot = self._boot = kernel.boot_id(paths.host_root)
        self.environment = environment
        self.mode = environment.config.agent.mode  # for as long as this agent runs
        self.observing = environment.is_real and self.mode == "observe"
        state_dir, run_dir = modes.folders(paths.state_dir, paths.run_dir, observing=self.observing)
        self.checkpoint = Checkpoint(state_dir, run_dir)
        self.ledger = self.checkpoint.load()
        self.tuner = HostTuner(paths.host_root, run_dir, boot)
        self.placement_files = PlacementFiles(run_dir)
        self.event_log = self.tuner.event_log = EventLog(self.mode)
        self._told_of, self._narrowed = environment.pools, self.ledger.node_state.slices
        # Containers that the runtime may not have put where the ledger says.
        self.needs_update = {grant.id for grant in self.ledger.grants.rows.values() if grant.needs_update}
        self._unwritten: list[ContainerUpdate] = []  # for containers that no reply to a runtime reaches
        self._summarized: tuple[object, str] = None, ""
        self.revision = 0  # rises whenever a pinned grant changes
        self.disturbances = 0  # rises when others are about to write a pinned pod's cgroups, and tell nobody
        if self.ledger.node_state.boot != boot:
            with self.event() as now:
                lifecycle.reboot(self.ledger, boot, now)
        self.first_edition = self.edition

    @property
    def edition(self) -> object:
        """Differs after any commit, and any change of the machine or the configuration."""
        return self.checkpoint.commits, self.environment.pools, self.environment.config

    @contextlib.contextmanager
    def event(self, *, memory: bool = False) -> Iterator[float]:
        """One transaction, at the time that it yields. An exception leaves everything as it was."""
        now = time.time()
        try:
            self.environment.refresh(memory=memory)
            if self.needs_repair:
                self._repair()
            lifecycle.expire(self.ledger, now)
            if self.ledger.node_state.slices and not self._uses_slices:
                self.ledger.note(slices=())
            yield now
            self._commit()
            self.write(self._unwritten)
        except BaseException:
            self.ledger.roll_back()
            raise
        finally:
            self._unwritten.clear()

    @contextlib.contextmanager
    def refusable(self, container: Container, event: str) -> Iterator[None]:
        """Keeps a refusal for `explain`, in a transaction of its own since the event's is undone."""
        try:
            yield
        except Refusal as refusal:
            crowded = isinstance(refusal, NoRoom)
            lifecycle.note_refusal(self.ledger, container, event, str(refusal), time.time(), crowded)
            row = self.ledger.refusals.rows[container_key(container.pod.uid, container.name)]
            self.event_log.refused(row, container.id)
            self._commit()
            raise

    @property
    def _uses_slices(self) -> bool:
        wanted = self.environment.config.cpu.shared_by == "slices"
        return wanted and not (self.tuner.slices_failed or self.observing)

    def find_slices(self, pod_cgroups: Iterable[str]) -> None:
        """Starts to rely on the slices that go with these pods. The commit narrows them."""
        known = set(before := self.ledger.node_state.slices)
        for parent, cgroup in {cgroup.rpartition("/")[0]: cgroup for cgroup in pod_cgroups}.items():
            if self._uses_slices and parent not in known:
                known.update(slices.of_qos(self.tuner.tree, cgroup))
        if (found := tuple(sorted(known))) != before:
            self.ledger.note(slices=found)

    @property
    def needs_repair(self) -> bool:
        facts = self.ledger.node_state
        return (
            hotplug.is_due(self.environment.pools, self.ledger)
            and facts.synchronized
            and facts.boot == self._boot
        )

    def _repair(self) -> None:
        """Committed apart, so that neither it nor the event that found the need can undo the other."""
        with contextlib.suppress(Refusal):
            changed = hotplug.run(self.environment.pools, self.ledger)
            self._commit()
            for grant in changed:
                log.warning("%s: %s", grant.label, grant.why.trouble or grant.why.notes[-1])

    def _commit(self) -> None:
        grants = self.ledger.grants
        if not (changes := self.ledger.changes()):
            return
        claims_changed = bool(self.ledger.claims.before)
        slices_changed = self.ledger.node_state.slices != self._narrowed
        pairs = [(old, grants.rows.get(key)) for key, old in grants.before.items()]
        if not self.checkpoint.commit(changes) and any(_gains(*pair) for pair in pairs):
            # What is held but not on record could be given out twice after a crash. All else heals itself.
            self.ledger.roll_back()
            tables = self.ledger.tables
            self.checkpoint.commit([(table, key, tables[table].rows.get(key)) for table, key, _ in changes])
            raise Refusal(f"its CPUs cannot be put on record: {self.checkpoint.problems[-1]}")
        self.needs_update.difference_update(grants.before)
        self.needs_update.update(new.id for _, new in pairs if new and new.needs_update)
        self.ledger.accept()
        self.event_log.committed(pairs)
        if self._only_confirms(pairs):
            pairs = []
        touched = [grant.placement for pair in pairs for grant in pair if grant]
        if any(placement.cpu_order for placement in touched):
            self.revision += 1
        if slices_changed or any(placement.cpu_order or placement.mems for placement in touched):
            self.apply()
        if (
            claims_changed
            or self._told_of is not self.environment.pools
            or any(placement.holds_any for placement in touched)
        ):
            self._refresh_bulletins()

    def _only_confirms(self, pairs: list[tuple[Grant | None, Grant | None]]) -> bool:
        """That a container has been created asks nothing of the host, unless tuning is about."""
        old, new = pairs[0] if len(pairs) == 1 else (None, None)
        return (
            bool(old and old.placement.cpu_order and old.phase == PROVISIONAL)
            and new == (old and old._replace(phase=CREATED))
            and not self.tuner.failures
            and all(grant.request.tuned == tuning.NONE for grant in self.ledger.grants.pinned.values())
        )

    def apply(self, *, thorough: bool = False) -> None:
        """Between events only."""
        if self.observing:
            return
        self._narrowed = self.ledger.node_state.slices
        self.tuner.apply(self.environment.pools, self.ledger, thorough=thorough)
        if self._narrowed and self.tuner.slices_failed:
            log.warning("the QoS slices cannot be narrowed, so each shared container gets an update instead")
            self.ledger.note(slices=())
            self._commit()

    def check_host(self) -> None:
        """Trusts nothing that an earlier run has written."""
        self.apply(thorough=True)
        self._refresh_bulletins()

    def _refresh_bulletins(self) -> None:
        self._told_of = self.environment.pools
        self.placement_files.refresh(self.environment.pools, self.ledger)

    @property
    def owes_orders(self) -> bool:
        return not self.observing and bool(
            self.needs_update
            or (self.pools_moved and updates.for_pools(self.environment.pools, self.ledger, ()))
        )

    @property
    def pools_moved(self) -> bool:
        return self.ledger.node_state.sent != self._summary()

    def _summary(self) -> str:
        """Asked for after every event, though few change it."""
        basis = self.environment.pools, self.ledger.grants.held, self.ledger.node_state.slices
        known, text = self._summarized
        self._summarized = (
            basis,
            text if basis == known else updates.summary(self.environment.pools, self.ledger),
        )
        return self._summarized[1]

    def orders_due(self, own: str = "", *, force: bool = False) -> list[ContainerUpdate]:
        """For a reply to carry, and so noted as sent. `own` is the event's container, which is left out."""
        pools, ledger = self.environment.pools, self.ledger
        due = []
        singles = self.needs_update.union(ledger.node_state.unconfirmed if force else ()) - {own}
        for grant in filter(None, map(ledger.grants.rows.get, sorted(singles))):
            due.append(updates.for_one(pools, ledger, grant, unbind=True))
            ledger.grants.put(grant.id, grant._replace(needs_update=False))
            self.disturbances += bool(self.pinned_in(grant.sandbox))
        if singles:
            ledger.note(
                unconfirmed=tuple(
                    sorted(singles.union(ledger.node_state.unconfirmed) & ledger.grants.rows.keys())
                )
            )
        if (summary := self._summary()) != ledger.node_state.sent or force:
            due += updates.for_pools(pools, ledger, singles | {own})
            ledger.note(sent=summary)
        return self.for_reply(order for order in due if order.cpus)

    def for_reply(self, due: Iterable[ContainerUpdate]) -> list[ContainerUpdate]:
        """Keeps back the orders for containers outside Kubernetes, to be written after the commit."""
        carried: list[ContainerUpdate] = []
        for order in due:
            (self._unwritten if self.ledger.grants.rows[order.ids[0]].standalone else carried).append(order)
        return carried

    def write(self, due: Iterable[ContainerUpdate]) -> None:
        rows = self.ledger.grants.rows
        pairs = [(rows[each], order) for order in due for each in order.ids if each in rows]
        if pairs and not self.observing:
            cpusets.write(self.tuner.tree, self.tuner.undo, pairs)

    def delivered(self) -> None:
        """A container's event has gone through. With no creation still open, so have all earlier replies."""
        if self.ledger.node_state.unconfirmed and not self.ledger.grants.provisional:
            self.ledger.note(unconfirmed=())

    def pinned_in(self, sandbox: str) -> list[Grant]:
        return [grant for grant in self.ledger.grants.pinned.values() if grant.sandbox == sandbox]

    def mark_needs_update(self, grant: Grant) -> None:
        self.ledger.grants.put(grant.id, grant._replace(needs_update=True))


def _gains(old: Grant | None, new: Grant | None) -> bool:
    if old and new:
        return bool(new.cpus & ~old.cpus)
    return bool(new and new.placement.holds_any)
