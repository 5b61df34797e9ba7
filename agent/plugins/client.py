"""Calls to one plugin, with retries and a deadline.

A handler must not let other events in, so the calls block. They run on a thread and a loop of their own,
which the caller can abandon whatever the plugin does.
"""

import asyncio
import itertools
import math
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

import anyio
from google.protobuf.empty_pb2 import Empty
from grpclib import GRPCError, Status
from grpclib.client import Channel, Handler
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import StreamTerminatedError
from grpclib.protocol import H2Protocol

from agent.errors import quoted
from agent.gen.rpc.bayplan.plugin import v1
from agent.plugins import peer_auth
from agent.plugins.errors import Failed, Fault, Late, shortened
from agent.policy.plugins import Plugin

_PAUSES = (0.01, 0.03, 0.1)
_LONGEST_PAUSE = 0.2
# For one reply. A full inventory takes under half, and decoding much more would outlast any deadline.
_MOST_BYTES = 256 << 10

Reply = TypeVar("Reply")
Result = TypeVar("Result")


class _LimitedProtocol(H2Protocol):
    """Closes the connection when a reply grows too large."""

    received = 0

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self.received > _MOST_BYTES:
            self.processor.close()
        else:
            super().data_received(data)


class _StrictCodec(ProtoCodec):
    def decode(self, data: bytes, message_type: Any) -> Any:
        Empty.FromString(data)  # betterproto2 accepts a truncated message
        return super().decode(data, message_type)


class _Channel(Channel):
    """grpclib takes no open socket, and one that it opened by itself would go unchecked."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(codec=_StrictCodec())
        self._connection: socket.socket | None = connection
        self.limited = _LimitedProtocol(Handler(), self._config, self._h2_config)

    async def _create_connection(self) -> H2Protocol:
        connection, self._connection = self._connection, None
        if connection is None:
            raise ConnectionResetError(0, "it hung up")
        await self._loop.create_unix_connection(lambda: self.limited, sock=connection)
        return self.limited


class PluginClient:
    def __init__(self, path: str, rules: Plugin, setup: v1.Setup) -> None:
        self._path, self._rules, self._setup = path, rules, setup
        self.deadline = 0.0  # by the monotonic clock
        self._channel: _Channel | None = None
        self._step = self._last_error = ""
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        threading.Thread(target=self._run, name=f"plugin {setup.name}", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)

    def call(
        self,
        step: str,
        send: Callable[[v1.PluginStub], Awaitable[Reply]],
        read: Callable[[Reply | None], Result],
        retry_until: float = math.inf,
    ) -> Result:
        """`read` gets None if the plugin lacks the call, and may raise anything at an invalid reply.

        After `retry_until`, UNAVAILABLE is an error like any other.
        """
        self._step, self._last_error = step, ""
        future = asyncio.run_coroutine_threadsafe(
            self._call_with_retries(step, send, read, retry_until), self._loop
        )
        try:
            return future.result(max(self.deadline - time.monotonic(), 0))
        except TimeoutError:
            future.cancel()
            raise Late(self._last_error or f"has not answered {self._step} in time") from None

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closed.wait()
        self._disconnect()

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    async def _call_with_retries(
        self,
        step: str,
        send: Callable[[v1.PluginStub], Awaitable[Any]],
        read: Callable[[Any], Result],
        retry_until: float,
    ) -> Result:
        pauses = itertools.chain(_PAUSES, itertools.repeat(_LONGEST_PAUSE))
        while True:
            try:
                stub = await self._connected()
                self._step = step
                return read(await self._reply(send(stub)))
            except GRPCError as error:
                self._last_error = (
                    f"has failed at {self._step}: {shortened(error.message or error.status.name)}"
                )
                in_call = self._step == step  # and not in the Configure before it
                if error.status != Status.UNAVAILABLE or (in_call and time.monotonic() > retry_until):
                    kind = Failed if in_call else Fault
                    raise kind(self._last_error) from None
            except (OSError, StreamTerminatedError) as error:
                if self._channel and self._channel.limited.received > _MOST_BYTES:
                    raise Fault(f"has answered {self._step} with more than {_MOST_BYTES >> 10} KiB") from None
                self._last_error = f"has hung up during {self._step}"
                if not self._channel and isinstance(error, OSError):
                    self._last_error = f"cannot be reached at {self._path}: {error.strerror or error}"
            except Fault:
                raise
            except Exception as error:  # the decoders trust their input, and fail in any number of ways
                why = shortened(str(error) or type(error).__name__)
                raise Fault(f"has answered {self._step} with garbage ({why})") from None
            self._disconnect()
            await asyncio.sleep(next(pauses))

    async def _reply(self, call: Awaitable[Reply]) -> Reply | None:
        assert self._channel
        self._channel.limited.received = 0
        try:
            return await call
        except GRPCError as error:
            if error.status != Status.UNIMPLEMENTED:
                raise
            return None

    async def _connected(self) -> v1.PluginStub:
        """Each connection may have a new process at its end, so each starts with Configure."""
        if self._channel:
            return v1.PluginStub(self._channel)
        self._step = "Configure"
        self._channel = _Channel(await self._open_socket())
        stub = v1.PluginStub(self._channel)
        agreement = await self._reply(stub.configure(self._setup))
        if not agreement or agreement.api_version not in self._setup.api_versions:
            version = f"version {quoted(agreement.api_version)}" if agreement else "no version"
            raise Fault(f"speaks {version} of the plugin API, and bayplan {self._setup.api_versions[-1]}")
        return stub

    async def _open_socket(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            connection.connect(self._path)
            await anyio.wait_readable(connection)
            peer_auth.check(peer_auth.peek(connection), self._setup.name, self._rules)
        except BaseException:
            connection.close()
            raise
        return connection
