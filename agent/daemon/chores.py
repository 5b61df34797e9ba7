"""The agent's side of the periodic check, and the background work as far as it needs no event loop.

An agent that was started for a check exits at once if no work is due. `background.py` does the work.
"""

import contextlib

from agent.cluster import timers
from agent.daemon.confinement import Confinement
from agent.daemon.restart_need import RestartNeed
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.errors import Refusal
from agent.text import printable


class Chores:
    def __init__(self, engine: Engine, doors: Dispatcher) -> None:
        self._engine, self._doors = engine, doors
        self.trigger = timers.PublishTrigger(engine.view)
        self.timers = timers.of_publisher(engine.view), timers.of_poll(engine.view)
        self.confinement = Confinement(engine.view)
        self.restarts = RestartNeed(engine)

    def check(self) -> str:
        """As `bayplan reconcile`, whose lines it returns. But the dry run follows only for a reason."""
        view, doors = self._engine.view, self._doors
        doors.ask_for_containers()
        with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is a problem already
            doors.reconcile()
        doors.refresh_fallback_file()
        if doors.bypassed:  # otherwise what has drifted is repaired, and its update is pending
            view.drifted_cpusets()
        self.confinement.look()
        problems = view.problems()
        self.restarts.request_if_changed(problems)
        lines = [f"repaired: {each}" for each in self._engine.operations.take_repairs()]
        lines += [f"problem: {each.sentence}" for each in problems]
        return "".join(f"{printable(line)}\n" for line in lines)

    def any_due(self) -> bool:
        view, maintenance = self._engine.view, self._engine.maintenance
        return bool(
            any(each.needed() for each in (self.trigger, *self.timers, self.confinement, self.restarts))
            or maintenance.has_systemd_changes
            or maintenance.has_recheck_request
            or view.has_pending_updates
            or view.ledger.grants.subscribed  # an earlier agent may have left a notification pending
            or self._engine.plugins.due()
        )
