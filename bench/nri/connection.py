"""The runtime's end of one plugin's connection. Requests are made ready first, and replies decoded after."""

import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple

from agent.gen import nri_pb2 as nri
from bench.nri.load import Workload
from tests.fakes import runtime
from tests.fakes.runtime import HungUp, Plugin, encode, frames

# So long that no fallback answers in the agent's place. A late reply shows in the figure.
_TIMEOUT_NS = 300 * 10**9
_PIECE = 3 << 20


class Reply(NamedTuple):
    at: float  # by perf_counter
    body: bytes

    @property
    def payload(self) -> bytes:
        """Raises Refused."""
        return runtime.payload_of(self.body)


class Connection:
    def __init__(self, plugin: Plugin) -> None:
        self._socket, self._mask = plugin.socket, plugin.mask
        # Python's own timeout would cost a poll before every read.
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 300, 0))
        self._file = self._socket.makefile("rb", 1 << 16)
        self._stream = 1

    def event(self, kind: int, about: Workload) -> bytes:
        """Empty if the plugin has not subscribed to it."""
        if not self._mask & 1 << (kind - 1):
            return b""
        container = about.container if kind > 3 else None
        if kind in runtime.OWN_CALLS:
            return self._request(runtime.OWN_CALLS[kind], encode([(1, about.pod), (2, container)]))
        return self._request("StateChange", encode([(1, kind), (2, about.pod), (3, container)]))

    def snapshot(self, running: Sequence[Workload]) -> list[bytes]:
        """A Synchronize, in as many pieces as its size calls for."""
        pieces = [bytearray()]
        for pod, container in running:
            if len(pieces[-1]) > _PIECE:
                pieces[-1] += encode([(3, 1)])
                pieces.append(bytearray())
            pieces[-1] += nri.Snapshot(pods=[pod], containers=[container]).SerializeToString()
        return [self._request("Synchronize", bytes(piece)) for piece in pieces]

    def exchange(self, requests: Sequence[bytes]) -> tuple[float, list[Reply]]:
        """Sends each as soon as the last is answered. Returns the time of the start too."""
        replies, started = [], time.perf_counter()
        for request in requests:
            self._socket.sendall(request)
            body = self._receive() if request else b""
            replies.append((time.perf_counter(), body))
        return started, [Reply(*reply) for reply in replies]

    def close(self) -> None:
        self._file.close()

    def _request(self, method: str, payload: bytes) -> bytes:
        self._stream += 2
        body = encode([(1, runtime.PLUGIN_SERVICE), (2, method), (3, payload), (4, _TIMEOUT_NS)])
        return frames(1, self._stream, 1, body)

    def _receive(self) -> bytes:
        lanes = {1: b"", 2: b""}
        while True:
            if len(header := self._file.read(8) or b"") < 8:
                raise HungUp("the plugin hung up, or has been silent for five minutes")
            lane, length = struct.unpack(">II", header)
            message = lanes[lane] = lanes[lane] + self._file.read(length)
            if len(message) >= 10 + int.from_bytes(message[:4]):
                if lane == 1:
                    return message[10:]
                # A call of the plugin's own, such as UpdateContainers.
                self._socket.sendall(frames(2, int.from_bytes(message[4:8]), 2, b""))
                lanes[lane] = b""
