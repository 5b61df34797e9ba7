"""An agent for `serve` mode. A container's name tells it what to do; a refusal tells how it was started."""

import json
import os
import resource
import select
import signal
import socket
import time
from contextlib import suppress

from agent.hooks import protocol


def describe(listeners: list[socket.socket]) -> bytes:
    sockets = [listener.getsockname() for listener in listeners]
    return json.dumps({"pid": os.getpid(), "sockets": sockets, "environment": dict(os.environ)}).encode()


def serve(connection: socket.socket, listeners: list[socket.socket]) -> None:
    reader = protocol.Reader()
    while data := connection.recv(65536):
        for kind, body in reader.feed(data):
            if kind == protocol.CREATE and b"crash" in body:
                os._exit(3)
            if kind == protocol.CREATE and b"freeze" in body:
                os.kill(os.getpid(), signal.SIGSTOP)
            if kind == protocol.CREATE and b"ignore-abort" in body:
                signal.signal(signal.SIGABRT, signal.SIG_IGN)
                time.sleep(3600)
            if kind & protocol.KIND == protocol.CREATE:
                connection.sendall(protocol.frame(protocol.REFUSED, describe(listeners)))
            else:
                connection.sendall(protocol.frame(protocol.OK))
            if b"exit" in body:
                connection.sendall(protocol.frame(protocol.BYE))
                os._exit(0)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    events, control = listeners = [socket.socket(fileno=descriptor) for descriptor in (3, 4)]
    while True:
        ready = select.select(listeners, [], [])[0]
        connection = (control if control in ready else events).accept()[0]
        with connection, suppress(ConnectionError):
            if control in ready:
                connection.sendall(describe(listeners))
            else:
                serve(connection, listeners)


if __name__ == "__main__":
    main()
