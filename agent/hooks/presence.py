"""Whether the relay is connected to the runtime: it then holds a lock on the run directory.

The kernel drops the lock however the relay ends, unless systemd keeps it with the connection for the next.
The relay imports this, so it imports only modules in C.
"""

import fcntl
import posix


def show(run_dir: str) -> int | None:
    return _lock(run_dir, fcntl.LOCK_SH)


def withdraw(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # systemd may hold a copy
    posix.close(descriptor)


def is_shown(run_dir: str) -> bool:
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
