"""The gRPC service for notifiers. What runs them is imported with the first call."""

import importlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import anyio
from grpclib import GRPCError, Status

from agent.engine.view import View
from agent.errors import SetupError
from agent.gen.rpc.bayplan import v1

if TYPE_CHECKING:
    from agent.notify.requests import Requests

Reply = TypeVar("Reply")


class Notifications(v1.NotificationsBase):
    def __init__(self, view: View, on_call: Callable[[], None]) -> None:
        self._view, self._on_call = view, on_call
        self._requests: Requests | None = None
        self._open_calls = 0

    @property
    def busy(self) -> bool:
        return self._open_calls > 0 or (self._requests is not None and self._requests.busy)

    async def notify(self, message: v1.NotifyRequest) -> v1.Notification:
        return await self._answer(lambda requests: requests.notify(message))

    async def list_notifications(self, message: v1.ListNotificationsRequest) -> v1.NotificationList:
        found = await self._answer(lambda requests: requests.latest(message.last, message.id))
        return v1.NotificationList(found)

    async def _answer(self, ask: Callable[["Requests"], Awaitable[Reply]]) -> Reply:
        self._open_calls += 1
        try:
            # In a thread, since an event may be waiting.
            module = await anyio.to_thread.run_sync(importlib.import_module, "agent.notify.requests")
            requests = self._requests = self._requests or module.Requests(self._view)
            return await ask(requests)
        except SetupError as error:
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from None
        finally:
            self._open_calls -= 1
            self._on_call()
