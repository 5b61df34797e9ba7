"""Local sockets, without the socket module, which would bring in enum and selectors."""

import _socket
import posix

_CHUNK = 64 << 10


def connect(path: str | bytes, kind: int = _socket.SOCK_STREAM) -> _socket.socket:
    """A local socket connects or fails at once, even without blocking."""
    connection = _socket.socket(_socket.AF_UNIX, kind | _socket.SOCK_NONBLOCK)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def bind(path: str, kind: int = _socket.SOCK_STREAM) -> _socket.socket:
    """For this user alone, in place of whatever is there."""
    remove(path)
    bound = _socket.socket(_socket.AF_UNIX, kind)
    umask = posix.umask(0o177)
    try:
        bound.bind(path)
    except OSError:
        bound.close()
        raise
    finally:
        posix.umask(umask)
    return bound


def remove(path: str) -> None:
    if posix.access(path, posix.F_OK, follow_symlinks=False):
        posix.unlink(path)


def receive(connection: _socket.socket) -> bytes | None:
    """Empty at the end of the stream, and None if nothing has come."""
    try:
        return connection.recv(_CHUNK)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def send(connection: _socket.socket, output: bytearray) -> None:
    """Takes what it has sent out of `output`."""
    try:
        del output[: connection.send(output)]
    except BlockingIOError:
        pass
    except ConnectionError:
        # Reading finds the end too, but only after the peer's last frames, which may hold a BYE.
        output.clear()


def hang_up(connection: _socket.socket) -> None:
    """Closing is not enough, since systemd may hold a copy."""
    try:
        connection.shutdown(_socket.SHUT_RDWR)
    except OSError:
        return
    finally:
        connection.close()
