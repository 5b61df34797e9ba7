"""The periodic check as its unit runs it: one request to the agent, on the socket for events.

The agent needs no gRPC and no event loop to answer that. This side imports only modules in C.
"""

import _socket
import sys

from agent import affinity
from agent.hooks import protocol

_TIMEOUT = 60
_ATTEMPTS = 3  # a request can meet an agent that is just exiting


def main(arguments: list[str]) -> int:
    """The argument is the run directory."""
    affinity.keep_off_pinned_cpus()
    path = f"{arguments[0]}/{protocol.SOCKET}"
    try:
        report = _ask(path)
    except (FileNotFoundError, ConnectionRefusedError):
        why = f"nothing listens on {path}; run `systemctl start bayplan.socket`"
    except (OSError, protocol.ProtocolError):
        why = "the agent does not answer; see `journalctl -u bayplan.service`"
    else:
        sys.stdout.buffer.write(report)
        return 0
    print(f"bayplan: {why}", file=sys.stderr)
    return 1


def _ask(path: str) -> bytes:
    for _ in range(_ATTEMPTS):
        connection, reader = _socket.socket(_socket.AF_UNIX), protocol.Reader()
        try:
            connection.settimeout(_TIMEOUT)
            connection.connect(path)
            connection.sendall(protocol.frame(protocol.CHECK))
            connection.shutdown(_socket.SHUT_WR)  # the agent stays for as long as a client may ask more
            while data := connection.recv(1 << 16):
                for kind, body in reader.feed(data):
                    if kind == protocol.OK:
                        return body
        except (ConnectionResetError, BrokenPipeError):
            pass
        finally:
            connection.close()
    raise ConnectionResetError("the agent hung up")
