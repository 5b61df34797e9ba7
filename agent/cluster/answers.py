"""Hands notification objects to the agent, and writes this node's answers to them.

The answer `Running` is on the API server before the agent is asked, and after that the agent's record is only
read. So a notifier does not run again, even if the node loses all that it has stored.
"""

import os
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from http import HTTPStatus
from typing import Any

import anyio
from grpclib import GRPCError, Status
from grpclib.client import Channel
from grpclib.exceptions import ProtocolError, StreamTerminatedError

from agent.cluster import client, kube, notification, publisher
from agent.cluster.kube import ApiError
from agent.cluster.notification import Answer, NotificationObject
from agent.cluster.pods import ApiPod
from agent.errors import SetupError
from agent.gen.rpc.bayplan import v1
from agent.hooks import bypass
from agent.hooks.protocol import CONTROL_SOCKET
from agent.policy.config import Config

_WAIT_SECONDS = 1  # for results, before the next object has its turn
_LOOKUPS = 3  # a call can reach an agent that is just exiting


class Answers:
    """For one poll. Methods raise SetupError."""

    def __init__(self, config: Config, api: kube.Api, say: Callable[[str], None]) -> None:
        self._config, self._api, self._say = config, api, say
        self._node = publisher.node_name(config, api)
        self._agent_failure: SetupError | None = None  # only one object waits for an agent that is down

    def advance(self, path: str, uid: str) -> Answer | None:
        """Takes one object as far as it can go now. None if this node has nothing more to do for it."""
        if not (found := self._read(path, uid)):
            return None
        earlier = found.answer_of(self._node)
        if earlier.get("finished"):
            return None
        if not notification.has_started(earlier):
            answer = self._start(path, found, earlier)
        elif self._bypassed:
            return earlier
        else:
            record = self._look_up(found)
            answer = self._from_record(found, record) if record else notification.not_on_record()
        if answer is None or not self._write(path, uid, answer):
            return None
        if not answer["finished"]:
            return answer
        self._say(f"{found.namespace}/{found.name} ({found.id}): {answer['state']}, {answer['message']!r}")
        return None

    def _start(self, path: str, found: NotificationObject, earlier: Answer) -> Answer | None:
        if found.deleting:
            return None
        if not (pods := found.choose(self._pods)):
            return notification.no_pods() if earlier else None
        if self._is_late(found):
            return notification.too_late(earlier)
        if self._bypassed:
            return notification.waiting("bypass is on")
        if self._config.agent.mode == "observe":
            return notification.waiting('agent.mode is "observe"')
        try:
            # This shows that the agent answers, while it is still certain that nothing has run.
            if record := self._look_up(found):
                return self._from_record(found, record)
        except SetupError as error:
            self._write(path, found.uid, notification.waiting(str(error)))
            raise
        if not self._write(path, found.uid, notification.running()):
            return None
        # The agent's start and the write may have been slow.
        return notification.too_late(earlier) if self._is_late(found) else self._run(path, found, pods)

    def _run(self, path: str, found: NotificationObject, pods: list[ApiPod]) -> Answer:
        scope = v1.NotifyScope(
            namespace=found.namespace,
            container=found.container,
            pod_uids=[pod.uid for pod in pods],
            # The end of the second in which the object was created, by this node's clock.
            created_before=found.created + 1 - self._api.clock_ahead,
        )
        request = v1.NotifyRequest(found.id, found.notifier, scope, _WAIT_SECONDS, for_object=True)
        try:
            return self._from_record(found, self._ask(lambda stub: stub.notify(request)))
        except GRPCError as error:
            why = error.message or error.status.name
            if error.status == Status.FAILED_PRECONDITION:  # the runtime or the disk, before anything has run
                self._write(path, found.uid, notification.waiting(why))
            raise SetupError(why) from None

    def _from_record(self, found: NotificationObject, record: v1.Notification) -> Answer:
        asked = record.scope.pod_uids if record.scope else []
        return notification.from_record(record, [pod for pod in found.choose(self._pods) if pod.uid in asked])

    def _is_late(self, found: NotificationObject) -> bool:
        return time.time() + self._api.clock_ahead > found.deadline

    @property
    def _bypassed(self) -> bool:
        """Then the agent is not started."""
        return bypass.is_on(self._config.paths.run_dir, self._config.paths.state_dir)

    @cached_property
    def _pods(self) -> list[Any]:
        """The API server is asked, not the runtime: it has today's labels, and the agent need not start."""
        path = f"/api/v1/pods?fieldSelector=spec.nodeName%3D{self._node}&resourceVersion=0"
        return self._api.call("GET", path)["items"] or []

    def _read(self, path: str, uid: str) -> NotificationObject | None:
        """Not from the server's cache, which may lack this node's last answer. None if it is gone."""
        try:
            found = NotificationObject.of(self._api.call("GET", path))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return found if found.uid == uid else None

    def _write(self, path: str, uid: str, answer: Answer) -> bool:
        """False if the object is gone. It is read again, for the room that other nodes have left."""
        if not (found := self._read(path, uid)):
            return False
        patch = found.patch(self._node, answer)
        if patch[-1]["value"] == found.answer_of(self._node):
            return True
        try:
            self._api.call("PATCH", f"{path}/status", patch, kube.JSON_PATCH)
        except SetupError:  # the object may be gone, or only the server's reply lost
            if not (found := self._read(path, uid)):
                return False
            if patch[-1]["value"] != found.answer_of(self._node):
                raise
        return True

    def _look_up(self, found: NotificationObject) -> v1.Notification | None:
        async def first(stub: v1.NotificationsStub) -> v1.Notification:
            return (await stub.list_notifications(v1.ListNotificationsRequest(found.id))).notifications[0]

        try:
            return self._ask(first, _LOOKUPS)
        except GRPCError as error:
            if error.status == Status.NOT_FOUND:
                return None
            raise SetupError(error.message or error.status.name) from None

    def _ask(
        self, method: Callable[[v1.NotificationsStub], Awaitable[v1.Notification]], attempts: int = 1
    ) -> v1.Notification:
        """Raises GRPCError too, whose status says whether anything has run."""
        socket = os.path.join(self._config.paths.run_dir, CONTROL_SOCKET)

        async def call() -> v1.Notification:
            why = f"no answer in {client.TIMEOUT:g} s"
            with anyio.move_on_after(client.TIMEOUT):
                for _ in range(attempts):
                    try:
                        async with Channel(path=socket) as channel:
                            return await method(v1.NotificationsStub(channel))
                    except (OSError, ProtocolError, StreamTerminatedError) as error:
                        why = getattr(error, "strerror", None) or "it hung up"
            self._agent_failure = SetupError(
                f"the agent does not answer ({why}); see `journalctl -u bayplan.service`"
            )
            raise self._agent_failure

        if self._agent_failure:
            raise self._agent_failure
        return anyio.run(call)
