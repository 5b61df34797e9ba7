"""Serves the operator's gRPC API on the control socket: status, explain and reconcile, and the others."""

import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

import anyio
from grpclib import GRPCError, Status
from grpclib.events import RecvRequest, listen
from grpclib.server import Server

from agent.api import notify, report
from agent.api.operations import Operations
from agent.cluster import inventory
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.errors import quoted
from agent.gen.rpc.bayplan import v1


class RestartCheck(Protocol):
    """The search for containers that would be refused at their next restart."""

    def request(self) -> None: ...

    async def wait(self) -> None: ...


class _Control(v1.ControlBase):
    def __init__(
        self, engine: Engine, doors: Dispatcher, on_call: Callable[[], None], restarts: RestartCheck
    ) -> None:
        self._engine, self._doors, self._on_call, self._restarts = engine, doors, on_call, restarts

    async def get_status(self, message: v1.GetStatusRequest) -> v1.Status:
        self._doors.catch_up()
        self._on_call()
        self._engine.view.refresh()
        await self._restarts.wait()
        return report.status(self._engine.view)

    async def explain(self, message: v1.ExplainRequest) -> v1.Explanation:
        self._doors.catch_up()
        self._on_call()
        self._engine.view.refresh()
        await self._restarts.wait()
        if accounts := report.accounts(self._engine.view, message.namespace, message.pod):
            return v1.Explanation(accounts, report.problems_of(self._engine.view, accounts))
        name = quoted(f"{message.namespace}/{message.pod}".lstrip("/"))
        why = f"pod {name} has no container here and no recent refusal; `bayplan status` lists those that run"
        raise GRPCError(Status.NOT_FOUND, why)

    async def reconcile(self, message: v1.ReconcileRequest) -> v1.Reconciled:
        self._doors.reconcile()
        self._on_call()
        repairs = self._engine.operations.take_repairs()
        self._restarts.request()
        await self._restarts.wait()
        return v1.Reconciled([problem.sentence for problem in self._engine.view.problems()], repairs)


class ControlServer:
    def __init__(
        self, engine: Engine, doors: Dispatcher, on_call: Callable[[], None], restarts: RestartCheck
    ) -> None:
        self._notifications = notify.Notifications(engine.view, on_call)
        self._server = Server(
            [
                _Control(engine, doors, on_call, restarts),
                Operations(engine, doors, on_call),
                self._notifications,
                inventory.Service(engine, doors, on_call),
            ]
        )

    @property
    def busy(self) -> bool:
        return self._notifications.busy

    async def serve(self, listener: socket.socket, before_call: Callable[[], Awaitable[None]]) -> None:
        async def on_request(_: RecvRequest) -> None:
            await before_call()

        listen(self._server, RecvRequest, on_request)
        await self._server.start(sock=listener)
        try:
            await anyio.sleep_forever()
        finally:
            self._server.close()
