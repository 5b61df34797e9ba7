"""Has bayplan-poll.timer run while the configuration asks for notification objects, and only then."""

import logging
import os

import anyio

from agent import files
from agent.engine.view import View
from agent.host import systemd

log = logging.getLogger(__name__)


class PollTimer:
    """`needed` and `work` are for a `RetryTask`."""

    def __init__(self, view: View) -> None:
        self._view = view
        # It exists while the timer should run, and its age shows a timer that does not.
        self._outcome = os.path.join(view.paths.run_dir, files.POLL_OUTCOME)
        # None is not known. So each new agent starts the timer again, if somebody has stopped it.
        self._running: bool | None = None if os.path.exists(self._outcome) else False

    def needed(self) -> bool:
        return self._view.config.cluster.polls != self._running

    async def work(self) -> None:
        wanted = self._view.config.cluster.polls
        self._running = None
        try:
            if wanted and not os.path.exists(self._outcome):
                files.replace(self._outcome, "")  # which also makes the folder that the unit may write
            if self._view.paths.host_root == "/":
                method = "StartUnit" if wanted else "StopUnit"
                call = systemd.MethodCall(method, "ss", ("bayplan-poll.timer", "replace"))
                await anyio.to_thread.run_sync(systemd.send, call, abandon_on_cancel=True)
            if not wanted and os.path.exists(self._outcome):
                os.unlink(self._outcome)
            self._running = wanted
        except OSError as error:
            log.warning("bayplan-poll.timer does not follow cluster.notifications: %s", error)
