"""One request to the agent. This runs for every container, so it imports only modules in C."""

import _socket
import marshal
import time

from agent.errors import Refusal
from agent.hooks import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The runtimes wait for minutes, but for a delete containerd gives ten seconds in all.
TIMEOUT, SHORT_TIMEOUT = 30.0, 2.0


class Unreachable(Exception):
    """The agent has given no answer. It may still act on the request."""


def ask(run_dir: str, step: str, timeout: float = TIMEOUT, **fields: object) -> "dict[str, Any]":
    """`step` is an `OciStep`. Raises Refusal or Unreachable. If the agent dies, it is asked once more."""
    deadline = time.monotonic() + timeout
    body = marshal.dumps({"step": step, "deadline": deadline, **fields})
    flags = 0
    while True:
        try:
            kind, reply = _exchange(f"{run_dir}/{protocol.SOCKET}", protocol.OCI | flags, body, deadline)
        except (OSError, protocol.ProtocolError) as error:
            died = isinstance(error, ConnectionResetError | BrokenPipeError)
            if flags == protocol.REPLAYED or not died:
                raise Unreachable(error) from None
            flags = protocol.REPLAYED
            continue
        if kind == protocol.REFUSED:
            raise Refusal(reply.decode(errors="replace"))
        if kind != protocol.BYE:
            answer: dict[str, Any] = marshal.loads(reply)
            return answer


def record_missed(run_dir: str, line: str = "") -> None:
    """Makes the agent list the containers at its next event. The line is a new one's id and bundle."""
    try:
        with open(f"{run_dir}/{protocol.MISSED}", "ab") as file:
            file.write(f"{line}\n".encode(errors="replace") if line else b"")
    except OSError:
        return


def error_line(refusal: Refusal) -> str:
    """As one line, for the runtime to pass on."""
    return f"bayplan: {' '.join(str(refusal).splitlines())}"


def _exchange(path: str, kind: int, body: bytes, deadline: float) -> tuple[int, bytes]:
    connection, reader = _socket.socket(_socket.AF_UNIX), protocol.Reader()
    try:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        connection.connect(path)
        connection.sendall(protocol.frame(kind, body))
        while data := connection.recv(1 << 16):
            if frames := reader.feed(data):
                return frames[0]
        raise ConnectionResetError("the agent hung up")
    finally:
        connection.close()
