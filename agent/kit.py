"""To write a resource plugin, subclass `Plugin`, and pass one to `serve`. See docs/plugins.md."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import stat
import sys
import time
from collections.abc import Iterator
from typing import Any

from grpclib import GRPCError, Status
from grpclib.server import Server

from agent.gen.rpc.bayplan.plugin import v1

__all__ = ["Plugin", "Refuse", "Retry", "serve", "v1"]

_VERSION = 1
_FIRST_DESCRIPTOR = 3


class Refuse(Exception):
    """The container cannot have it, or the configuration is wrong. Say why, and what to do."""


class Retry(Exception):
    """The call may work in a moment. bayplan repeats it while there is time."""


class Plugin:
    """Every method is optional. They are called one at a time, and any call may be repeated."""

    def configure(self, config: dict[str, Any], setup: v1.Setup) -> None:
        """Comes before any other call, and again whenever bayplan connects."""

    def list_devices(self) -> v1.Inventory:
        return v1.Inventory()

    def admit(self, candidate: v1.Candidate) -> v1.Admission:
        return v1.Admission()

    def allocate(self, allocation: v1.Allocation) -> v1.Changes:
        return v1.Changes()

    def release(self, allocation: v1.Allocation) -> None:
        """May come for an allocation that failed, or that this process never saw."""


def serve(plugin: Plugin, *, idle_seconds: float | None = 60) -> None:
    """On the socket that systemd has passed, until idle; or else for good, at the path in `sys.argv[1]`."""
    if os.environ.get("LISTEN_PID") == str(os.getpid()):
        listener = socket.socket(fileno=_FIRST_DESCRIPTOR)
        listener.set_inheritable(False)
    elif len(sys.argv) == 2:
        listener, idle_seconds = _listen(sys.argv[1]), None
    else:
        raise SystemExit("a plugin needs a socket; start its .socket unit, or give it a path to listen on")
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_serve(_Service(plugin), listener, idle_seconds))


def _listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
        if os.path.exists(path) and stat.S_ISSOCK(os.lstat(path).st_mode):
            os.unlink(path)
        listener.bind(path)
        os.chmod(path, 0o600)
        listener.listen()
    except OSError as error:
        raise SystemExit(f"cannot listen on {path}: {error.strerror or error}; give another path") from None
    return listener


async def _serve(service: "_Service", listener: socket.socket, idle_seconds: float | None) -> None:
    server = Server([service])
    await server.start(sock=listener)
    if idle_seconds is None:
        await server.wait_closed()
        return
    # A call that this cuts off is repeated, which starts the next process.
    while (left := service.last_call + idle_seconds - time.monotonic()) > 0:
        await asyncio.sleep(left)
    server.close()


class _Service(v1.PluginBase):
    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self.last_call = time.monotonic()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        try:
            yield
        except Retry as error:
            raise GRPCError(Status.UNAVAILABLE, str(error)) from None
        except Refuse as error:
            raise GRPCError(Status.FAILED_PRECONDITION, str(error)) from None
        except Exception as error:
            # The text may hold what is not for a pod's owner to see.
            logging.getLogger(__name__).exception("a call has failed")
            raise GRPCError(Status.INTERNAL, f"{type(error).__name__}, which its log explains") from None
        finally:
            self.last_call = time.monotonic()

    async def configure(self, message: v1.Setup) -> v1.Agreement:
        if _VERSION in message.api_versions:
            with self._call():
                self._plugin.configure(json.loads(message.config_json), message)
        return v1.Agreement(_VERSION)

    async def list_devices(self, message: v1.ListDevicesRequest) -> v1.Inventory:
        with self._call():
            return self._plugin.list_devices() or v1.Inventory()

    async def admit(self, message: v1.Candidate) -> v1.Admission:
        with self._call():
            try:
                return self._plugin.admit(message) or v1.Admission()
            except Refuse as refusal:
                return v1.Admission(refusal=str(refusal) or "it gives no reason")

    async def allocate(self, message: v1.Allocation) -> v1.Changes:
        with self._call():
            try:
                return self._plugin.allocate(message) or v1.Changes()
            except Refuse as refusal:
                return v1.Changes(refusal=str(refusal) or "it gives no reason")

    async def release(self, message: v1.Allocation) -> v1.Released:
        with self._call():
            self._plugin.release(message)
        return v1.Released()
