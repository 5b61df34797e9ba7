"""Runs notify requests. Each is stored before anything runs, and so runs at most once."""

import asyncio
import dataclasses
import logging
import re
import time

import anyio
from grpclib import GRPCError, Status

from agent import cri
from agent.engine.view import View
from agent.errors import Refusal, SetupError, quoted
from agent.gen.rpc.bayplan.v1 import Notification, NotifyRequest, NotifyScope
from agent.gen.rpc.runtime import v1
from agent.notify import runner, selectors
from agent.notify.records import Records
from agent.notify.runner import Runner, Target
from agent.policy import annotations, notifiers
from agent.policy.notifiers import Notifier

REQUEST, OBJECT = "request", "object"
_DEFAULT_LAST, _MOST_LAST = 20, 1000
_NO_RESULT = "the agent ended before it had recorded a result; the notifier may or may not have run"
_TOO_NEW = "the container was created after the notification was asked for, so it was not notified"

Run = tuple[Target, Notifier | Refusal]

log = logging.getLogger(__name__)


class Requests:
    """Methods raise GRPCError, or SetupError if the runtime or the disk is at fault."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._records = Records(view.paths.state_dir)
        self._running: dict[str, tuple[Notification, asyncio.Task[Notification]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    async def notify(self, request: NotifyRequest) -> Notification:
        scope = request.scope or NotifyScope()
        try:
            _check(request, scope)
        except ValueError as error:
            raise GRPCError(Status.INVALID_ARGUMENT, str(error)) from None
        joined = request.id in self._running
        if not joined:
            cause = OBJECT if request.for_object else REQUEST
            begun = Notification(request.id, request.notifier, cause, scope, time.time())
            # A task of its own, since a client that disconnects cancels this one.
            self._running[request.id] = begun, asyncio.create_task(self._run_once(begun))
        found, task = self._running[request.id]
        if (found.notifier, found.scope) == (request.notifier, scope):
            await asyncio.wait([task], timeout=request.wait_seconds or None)
            found = task.result() if task.done() else found
        if (found.notifier, found.scope) != (request.notifier, scope):
            why = f"id {request.id} was used for another notifier or other pods; give a new id"
            raise GRPCError(Status.ALREADY_EXISTS, why)
        return dataclasses.replace(found, repeated=found.repeated or joined)

    async def latest(self, number: int, identifier: str) -> list[Notification]:
        running = {key: begun for key, (begun, _) in self._running.items()}
        found = await self._records.latest(min(number or _DEFAULT_LAST, _MOST_LAST), identifier)
        if identifier in running and not found:  # its containers are still being listed
            return [running[identifier]]
        if identifier and not found:
            raise GRPCError(
                Status.NOT_FOUND, f"id {quoted(identifier)} is not on record; leave it out to list"
            )
        listed = []
        for stored in found:
            begun = running.get(stored.id)
            listed.append(begun if begun and begun.results else stored)
        return listed

    async def _run_once(self, notification: Notification) -> Notification:
        try:
            for earlier in await self._records.latest(1, notification.id):
                return dataclasses.replace(earlier, repeated=True)
            self._view.refresh()
            async with runner.connect(self._view) as runtime:
                await self._run(runtime, notification, await _find(runtime, notification))
            notification.finished = True
            return notification
        finally:
            del self._running[notification.id]

    async def _run(self, runtime: cri.Client, notification: Notification, runs: list[Run]) -> None:
        unknown = [target.result(runner.UNKNOWN, _NO_RESULT) for target, _ in runs]
        await self._records.add(dataclasses.replace(notification, results=unknown))
        notification.results = [target.result(runner.PENDING) for target, _ in runs]
        request_runner = Runner(self._view)  # so that one request's slow commands do not hold up another's

        async def run_one(position: int, target: Target, notifier: Notifier | Refusal) -> None:
            if isinstance(notifier, Refusal):
                result = target.result(runner.FAILED, str(notifier))
            else:
                result = await request_runner.run(runtime, target, notification.notifier, notifier)
            notification.results[position] = result
            try:
                await self._records.set_result(notification.id, position, result)
            except SetupError as error:
                log.error("a notifier's result stays on record as unknown: %s", error)

        async with anyio.create_task_group() as tasks:
            for position, run in enumerate(runs):
                tasks.start_soon(run_one, position, *run)


def _check(request: NotifyRequest, scope: NotifyScope) -> None:
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,128}", request.id):
        raise ValueError(f"{quoted(request.id)} is no id; use 1 to 128 letters, digits and ._:-")
    notifiers.check_name(request.notifier)
    if max(map(len, (scope.namespace, scope.pod, scope.container))) > 253:
        raise ValueError("no namespace, pod or container has so long a name; check it")
    if not (selectors.parse(scope.selector) or scope.namespace or scope.pod or scope.all):
        raise ValueError("no pods are chosen; give a selector, a namespace or a pod, or ask for all")


async def _find(runtime: cri.Client, notification: Notification) -> list[Run]:
    """The runtime is asked, not the ledger: it has the labels, and containers that bayplan has missed."""
    scope = notification.scope or NotifyScope()
    requirements = selectors.parse(scope.selector)
    pods = {
        pod.id: (pod, pod.metadata)
        for pod in await runtime.sandboxes()
        if pod.state == v1.SandboxState.READY
        and pod.metadata
        and scope.namespace in ("", pod.metadata.namespace)
        and scope.pod in ("", pod.metadata.name, pod.metadata.uid)
        and (not scope.pod_uids or pod.metadata.uid in scope.pod_uids)
        and selectors.matches(requirements, pod.labels)
    }
    runs: list[Run] = []
    reached = set()
    for container in await runtime.containers():
        name = container.metadata.name if container.metadata else ""
        running = container.state == v1.ContainerState.RUNNING
        if not (running and container.sandbox_id in pods and scope.container in ("", name)):
            continue
        pod, named = pods[container.sandbox_id]
        notifier: Notifier | Refusal | None
        try:
            notifier = annotations.declared_notifiers(pod.annotations, name).get(notification.notifier)
        except Refusal as refusal:  # it started unchecked, and may have meant to declare this one
            notifier = refusal
        if notifier and 0 < scope.created_before < container.created_at / 1e9:
            notifier = Refusal(_TOO_NEW)
        if notifier:
            runs.append(
                (Target(named.namespace, named.name, name, container.id, pod.runtime_handler), notifier)
            )
            reached.add(pod.id)
        await anyio.lowlevel.checkpoint()  # YAML is slow, and an event may be waiting
    notification.pods_matched, notification.pods_skipped = len(pods), len(pods) - len(reached)
    return sorted(runs, key=lambda run: run[0])
