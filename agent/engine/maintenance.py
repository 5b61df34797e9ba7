"""What the agent's process has the engine do between events. It decides nothing about containers."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

from agent.engine import placement_file
from agent.engine.apply import SystemdChange
from agent.engine.drift import DriftRepair
from agent.engine.problem_file import Restarts
from agent.engine.steps import Steps
from agent.errors import Refusal
from agent.host import attributes
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.problem import Problem
from agent.state.history import Entry


class Maintenance:
    def __init__(self, steps: Steps, drift: DriftRepair) -> None:
        self._steps, self._drift, self._environment = steps, drift, steps.environment
        self._problem_file = steps.problem_file
        self._inputs: tuple[Pools | None, int] = None, 0

    def configured_mode(self) -> str:
        """As the configuration's files say now. The engine keeps the mode that it started in."""
        return self._environment.source.current().agent.mode

    def same_configuration(self) -> AbstractContextManager[None]:
        """Within the block, the configuration's files are not looked at again."""
        return self._environment.source.unchanged()

    def follow_configuration(self) -> None:
        """Has named pools and local containers follow an edit now, and not only at the next event."""
        self._environment.refresh()
        self._steps.follow_configuration()

    def check_host(self) -> None:
        """Reads back all that bayplan has set on the host, and sets again what differs.

        The updates in the last reply to a stop are pending again if the kernel lacks them.
        """
        if self._drift.expects_updates:
            with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is a problem already
                with self._steps.begin():
                    self._drift.find_lost_updates()
                    changes = self._steps.commit()
                self._steps.apply(changes)
        self._steps.check_host()

    def set_door_problem(self, key: str, problem: Problem | None) -> None:
        """Lists what only a door can see, until it is set to None."""
        if problem:
            self._steps.door_problems[key] = problem
        else:
            self._steps.door_problems.pop(key, None)

    @property
    def has_changed_host(self) -> bool:
        return bool(self._environment.undo.records)

    @property
    def has_anything_to_recheck(self) -> bool:
        return (
            self.has_changed_host or bool(self._steps.ledger.grants.pod_level) or self._drift.expects_updates
        )

    @property
    def has_recheck_request(self) -> bool:
        return self._steps.updates.recheck_wanted

    def take_recheck_request(self) -> bool:
        """Whether, since the last call, an event has shown that others will write a pinned pod's cgroups."""
        updates = self._steps.updates
        wanted, updates.recheck_wanted = updates.recheck_wanted, False
        return wanted

    @property
    def has_systemd_changes(self) -> bool:
        return bool(attributes.unknown_to_systemd(self._environment.undo))

    def systemd_changes(self) -> Iterator[SystemdChange]:
        """Each is looked up when its turn comes, since an event may change it during the wait for another."""
        for path in attributes.unknown_to_systemd(self._environment.undo):
            if change := self._steps.applier.systemd_change(path):
                yield change

    def note_systemd_failure(self, change: SystemdChange, error: OSError) -> None:
        """It is a problem until systemd has been told, or the file has another value."""
        self._steps.systemd_failures[change.path] = change.record, str(error)

    def write_placement_file(self, grant: Grant) -> bool:
        """Whether the container's file, if it has one, is up to date now."""
        steps = self._steps
        return steps.placement_files.write(grant, placement_file.compose(steps.plan, steps.ledger, grant))

    @property
    def waiting_log_entries(self) -> int:
        return len(self._steps.event_log)

    def take_log_entries(self, most: int) -> list[Entry]:
        return self._steps.event_log.take(most)

    def on_log_entry(self, listener: Callable[[], None]) -> None:
        """The listener runs in the middle of an event, so it should do no more than wake a task."""
        self._steps.event_log.subscribe(listener)

    # For the list of problems

    def on_problem_change(self, listener: Callable[[], None]) -> None:
        """The listener runs when the list is made, if it has gained or lost an entry."""
        self._problem_file.on_listing = listener

    def note_publisher_run(self, failure: str) -> None:
        self._problem_file.keep(self._problem_file.content._replace(publisher_failure=failure))

    @property
    def configuration_file(self) -> str:
        return self._environment.source.main

    @property
    def restart_check_inputs(self) -> int:
        """A digest of the configuration and the machine, which is the same for the next agent."""
        pools = self._environment.pools
        if self._inputs[0] is not pools:
            inputs = (
                self._environment.source.texts,
                pools.reserved,
                pools.machine.online,
                pools.machine.capacity,
            )
            self._inputs = pools, zlib.crc32(ascii(inputs).encode())
        return self._inputs[1]

    @property
    def restart_check_is_outdated(self) -> bool:
        return self._problem_file.content.restarts.inputs != self.restart_check_inputs

    @property
    def restart_check_failed(self) -> bool:
        return bool(self._problem_file.content.restarts.failure)

    @property
    def restart_check_found_any(self) -> bool:
        return self.restart_check_failed or bool(self._problem_file.content.restarts.refusals)

    def note_restart_check(
        self, inputs: int, refusals: Mapping[str, str], restartable: tuple[str, ...], failure: str
    ) -> None:
        """After a failure, what the last check found stays listed."""
        content = self._problem_file.content
        restarts = Restarts(inputs, content.restarts.refusals if failure else refusals, failure, restartable)
        self._problem_file.keep(content._replace(restarts=restarts))
