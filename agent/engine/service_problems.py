"""What is wrong with bayplan's other processes: the relay, the publisher and the poll."""

import contextlib
import os
import time
from collections.abc import Iterator

from agent import files
from agent.engine.problem_file import ProblemFile
from agent.hooks import relay_control
from agent.placement.records import NRI
from agent.policy.config import Config, Paths
from agent.problem import Problem, Reason

_CONSEQUENCE = "so bayplan does not see new containers through NRI"
_NO_POLL_MINUTES = 10  # twice the time limit of bayplan-poll.service


def of_the_relay(paths: Paths) -> Iterator[Problem]:
    run_dir = paths.run_dir
    if not _uses_nri(paths) or relay_control.is_connected(run_dir):
        return
    # The message does no harm, and shows whether a relay listens.
    if not relay_control.wake(run_dir, relay_control.CHECK_BYPASS):
        remedy = "run `systemctl start bayplan-relay.service`"
        yield Problem(Reason.RELAY_STOPPED, f"the relay does not run, {_CONSEQUENCE}", remedy)
        return
    message = f"the relay is not connected to the runtime, {_CONSEQUENCE}"
    if why := files.read(os.path.join(run_dir, relay_control.FAILURE)):
        message = f"{message}: {why}"
    yield Problem(Reason.RELAY_DISCONNECTED, message, "see `journalctl -u bayplan-relay.service`")


def _uses_nri(paths: Paths) -> bool:
    """`bayplan serve` needs no installation, and is known by its relay's socket."""
    if doors := files.read(paths.host_root.rstrip("/") + files.INSTALLED_DOORS):
        return NRI in doors.split()
    return os.path.exists(os.path.join(paths.run_dir, relay_control.SOCKET))


def of_the_publisher(file: ProblemFile, config: Config) -> Iterator[Problem]:
    failure = file.content.publisher_failure
    if failure and config.cluster.kubeconfig:
        yield Problem(
            Reason.PUBLISHER_FAILED,
            f"the cluster's view of this node is out of date: {failure}",
            "`bayplan publish` tries again",
        )


def of_the_poll(config: Config) -> Iterator[Problem]:
    if config.cluster.notifications and (found := _why_no_poll(config)):
        why, remedy = found
        yield Problem(Reason.POLL_FAILED, f"notification objects may not reach this node: {why}", remedy)


def _why_no_poll(config: Config) -> tuple[str, str] | None:
    if not config.cluster.kubeconfig:
        return "it has no kubeconfig", "set cluster.kubeconfig, or cluster.notifications = false"
    outcome = os.path.join(config.paths.run_dir, files.POLL_OUTCOME)
    with contextlib.suppress(OSError):
        if time.time() - os.stat(outcome).st_mtime > 60 * _NO_POLL_MINUTES:
            remedy = "see `systemctl status bayplan-poll.timer bayplan-poll.service`"
            return f"no poll has ended for {_NO_POLL_MINUTES} minutes", remedy
    failure = files.read(outcome)
    return (failure, "`bayplan poll` tries again") if failure else None
