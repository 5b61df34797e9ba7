"""Runs one notifier in one container, whoever has asked for it. Never call this from a handler."""

import logging
import time
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import anyio
from grpclib import GRPCError, Status

from agent import cri
from agent.cgroups import paths
from agent.engine.view import View
from agent.errors import SetupError, counted
from agent.gen.rpc.bayplan.v1 import NotifierResult
from agent.notify import signals
from agent.policy import notifiers
from agent.policy.notifiers import Notifier

SUCCEEDED, FAILED, TIMED_OUT, UNKNOWN, PENDING = "succeeded", "failed", "timed-out", "unknown", "pending"
# A runtime may answer each command with 16 MiB.
MOST_AT_ONCE = 16
OUTPUT_BYTES = 2048

_MESSAGE_LENGTH = 500
_RUNTIME_SECONDS = 30  # for each call, on top of a command's own time
# A runtime that answers with one of these may have run the command.
_INCONCLUSIVE = (Status.UNAVAILABLE, Status.CANCELLED, Status.RESOURCE_EXHAUSTED)

log = logging.getLogger(__name__)


class Target(NamedTuple):
    namespace: str
    pod: str
    container: str
    id: str
    handler: str

    def result(self, outcome: str, message: str = "") -> NotifierResult:
        names = self.namespace, self.pod, self.container, self.id
        return NotifierResult(*names, outcome, message[:_MESSAGE_LENGTH], exit_code=-1)


def connect(view: View) -> AbstractAsyncContextManager[cri.Client]:
    given = view.config.paths
    if given.host_root != "/" and not given.cri_socket:
        raise SetupError("with paths.host_root set, the running system is left alone; set paths.cri_socket")
    runtime = view.ledger.node_state.runtime
    path = cri.socket_path(given, runtime) if runtime.name else cri.find_socket(given)
    return cri.connect(path, _RUNTIME_SECONDS)


class Runner:
    def __init__(self, view: View) -> None:
        self._view = view
        self._slots = anyio.Semaphore(MOST_AT_ONCE)

    async def run(self, runtime: cri.Client, target: Target, name: str, notifier: Notifier) -> NotifierResult:
        started = time.monotonic()
        if notifier.signal:
            result = await self._signal(runtime, target, notifier)
        else:
            async with self._slots:
                started = time.monotonic()
                result = await _execute(runtime, target, notifier)
        result.seconds = round(time.monotonic() - started, 3)
        level = logging.INFO if result.outcome == SUCCEEDED else logging.WARNING
        label = f"{target.namespace}/{target.pod}/{target.container}"
        log.log(level, "%r: notifier %s: %s, %r", label, name, result.outcome, result.message)
        return result

    async def _signal(self, runtime: cri.Client, target: Target, notifier: Notifier) -> NotifierResult:
        if why := notifiers.why_no_signals(target.handler, self._view.config):
            return target.result(FAILED, why)
        try:
            with anyio.fail_after(notifier.timeout):
                details = await runtime.details(target.id)
        except TimeoutError:
            return target.result(UNKNOWN, "the runtime did not name its process in time")
        except SetupError as error:
            return _unanswered(target, error)
        if not details.running:
            return target.result(FAILED, "it is not running")
        cgroup = paths.expand((details.spec.get("linux") or {}).get("cgroupsPath") or "")
        # A cgroup without its id would be one that it shares, and prove nothing.
        if details.pid <= 0 or target.id not in cgroup:
            return target.result(FAILED, "the runtime does not name its process and cgroup; use a command")
        try:
            tree = self._view.tree
            await anyio.to_thread.run_sync(signals.send, tree, cgroup, details.pid, notifier.signal)
        except SetupError as error:
            return target.result(FAILED, str(error))
        return target.result(SUCCEEDED, f"sent {notifiers.signal_name(notifier.signal)}")


async def _execute(runtime: cri.Client, target: Target, notifier: Notifier) -> NotifierResult:
    late = f"it was killed after {counted(notifier.timeout, 'second')}"
    try:
        outcome = await runtime.execute(target.id, notifier.command, notifier.timeout)
    except SetupError as error:
        if getattr(error.__context__, "status", None) == Status.DEADLINE_EXCEEDED:  # containerd's way
            return target.result(TIMED_OUT, late)
        return _unanswered(target, error)
    if outcome.exit_code == -1 and b"timed out" in outcome.stderr[:100]:  # CRI-O's
        return target.result(TIMED_OUT, late)
    result = target.result(FAILED if outcome.exit_code else SUCCEEDED, f"exit status {outcome.exit_code}")
    streams = outcome.stdout, outcome.stderr
    result.stdout, result.stderr = (each[-OUTPUT_BYTES:].decode(errors="replace") for each in streams)
    result.exit_code = outcome.exit_code
    result.truncated = max(map(len, streams)) > OUTPUT_BYTES
    return result


def _unanswered(target: Target, error: SetupError) -> NotifierResult:
    """If the runtime refused, the notifier has not run. If it did not answer, it may have."""
    cause = error.__context__
    refused = isinstance(cause, GRPCError) and cause.status not in _INCONCLUSIVE
    return target.result(FAILED if refused else UNKNOWN, str(error))
