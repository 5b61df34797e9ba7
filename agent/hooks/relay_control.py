"""How other processes wake the relay, and see whether it is connected to the runtime.

A connected relay holds a lock on the run directory. The kernel drops the lock however the relay ends, unless
systemd keeps it with the connection for the next relay. The relay imports this, so it imports only modules
in C.
"""

import _socket
import fcntl
import posix

SOCKET = "relay.sock"  # in the run directory

LOOK = b"!"  # at the bypass switch
SYNCHRONIZE = b"s"


def wake(run_dir: str, word: bytes) -> bool:
    """Whether a relay was there to hear it."""
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK)
    try:
        return bool(sender.sendto(word, f"{run_dir}/{SOCKET}"))
    except OSError:
        return False
    finally:
        sender.close()


def mark_connected(run_dir: str) -> int | None:
    return _lock(run_dir, fcntl.LOCK_SH)


def mark_disconnected(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # systemd may hold a copy
    posix.close(descriptor)


def is_connected(run_dir: str) -> bool:
    if (descriptor := _lock(run_dir, fcntl.LOCK_EX | fcntl.LOCK_NB)) is not None:
        posix.close(descriptor)
    return descriptor is None


def _lock(run_dir: str, how: int) -> int | None:
    try:
        descriptor = posix.open(run_dir, posix.O_RDONLY | posix.O_DIRECTORY)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        posix.close(descriptor)
        return None
    return descriptor
