"""Has systemd run the publisher and the poll, so that no API server can hold the agent up."""

import contextlib
import logging
import os
from collections.abc import Callable

from agent import files
from agent.cluster import heartbeat
from agent.engine.view import View
from agent.host import systemd
from agent.policy.config import Paths

log = logging.getLogger(__name__)


class Timer:
    """One that runs while the configuration asks for it. A file exists for as long."""

    def __init__(self, paths: Paths, unit: str, file: str, wanted: Callable[[], bool]) -> None:
        self._paths, self._unit, self._file, self._wanted = paths, unit, file, wanted
        self.running: bool | None = os.path.exists(file)  # None is not known

    def needed(self) -> bool:
        return self._wanted() != self.running

    def follow(self) -> None:
        """Blocks while systemd is busy."""
        wanted, self.running = self._wanted(), None
        try:
            if wanted and not os.path.exists(self._file):
                files.replace(self._file, "")  # which also makes the folder that the unit may write
            if self._paths.host_root == "/":
                method = "StartUnit" if wanted else "StopUnit"
                systemd.send(systemd.MethodCall(method, "ss", (self._unit, "replace")))
            if not wanted:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._file)
            self.running = wanted
        except OSError as error:
            log.warning("%s does not follow the configuration: %s", self._unit, error)


def of_publisher(view: View) -> Timer:
    file = _publishing_file(view.paths)
    return Timer(view.paths, "bayplan-publish.timer", file, lambda: bool(view.config.cluster.kubeconfig))


def of_poll(view: View) -> Timer:
    """The age of its file shows a timer that does not run."""
    file = os.path.join(view.paths.run_dir, files.POLL_OUTCOME)
    timer = Timer(view.paths, "bayplan-poll.timer", file, lambda: view.config.cluster.polls)
    if timer.running:  # each new agent starts it again, if somebody has stopped it
        timer.running = None
    return timer


def _publishing_file(paths: Paths) -> str:
    """The condition of bayplan-publish.timer. It outlives a reboot, after which the agent may not start."""
    return os.path.join(paths.state_dir, "publishing")


class PublishTrigger:
    """Writes the file on which bayplan-publish.path starts the publisher."""

    def __init__(self, view: View) -> None:
        self._view = view
        # A change that an earlier agent did not trigger for waits for the timer, which may have started us.
        was_on = os.path.exists(_publishing_file(view.paths))
        self._triggered_version = (view.first_version, 0) if was_on else None

    @property
    def _version(self) -> tuple[object, int]:
        return self._view.version, self._view.problem_changes

    def needed(self) -> bool:
        return bool(self._view.config.cluster.kubeconfig) and self._version != self._triggered_version

    async def work(self) -> None:
        due = os.path.join(self._view.paths.run_dir, heartbeat.DUE)
        try:
            os.makedirs(os.path.dirname(due), mode=0o700, exist_ok=True)
            os.close(os.open(due, os.O_WRONLY | os.O_CREAT, 0o600))
            self._triggered_version = self._version
        except OSError as error:
            log.warning("bayplan-publish.service has not been told of a change: %s", error)
