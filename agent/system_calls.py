"""The system calls that the packages' Python lacks, since it is built for glibc 2.17.

The relay and the wrapper use this too, so it imports only modules in C.
"""

import posix

CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
# glibc has no functions for these before 2.36. Their numbers are the same on x86-64 and arm64.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434


def memfd_create(name: str, flags: int) -> int:
    if hasattr(posix, "memfd_create"):  # which saves the relay the memory for _ctypes
        return posix.memfd_create(name, flags)
    return _call("memfd_create", name.encode(), flags)


def pidfd_open(pid: int) -> int:
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(descriptor: int, number: int) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, descriptor, int(number), None, 0)


def _call(name: str, *arguments: int | bytes | None) -> int:
    """A function of the C library. Raises OSError."""
    import _ctypes

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO

    result: int = Function(_ctypes.dlsym(_ctypes.dlopen(""), name))(*arguments)
    if result < 0:
        number = _ctypes.get_errno()
        raise OSError(number, posix.strerror(number))
    return result
