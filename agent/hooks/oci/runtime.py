"""Runs the real runtime as if its caller had. It imports only modules in C."""

import _signal  # type: ignore[import-not-found]
import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_FORWARDED = (
    _signal.SIGHUP,
    _signal.SIGINT,
    _signal.SIGQUIT,
    _signal.SIGTERM,
    _signal.SIGUSR1,
    _signal.SIGUSR2,
)
_CALLER = posix.getpid()


def exec_runtime(path: str, words: list[str]) -> "NoReturn":
    # Python ignores these two, and adds a locale to the environment.
    for number in _signal.SIGPIPE, _signal.SIGXFSZ:
        _signal.signal(number, _signal.SIG_DFL)
    with open("/proc/self/environ", "rb") as file:
        pairs = (entry.partition(b"=") for entry in file.read().split(b"\0"))
        environment = {name: value for name, _, value in pairs if name}
    # Sockets that are passed on to a container are addressed to one process.
    if environment.get(b"LISTEN_PID") == b"%d" % _CALLER:
        environment[b"LISTEN_PID"] = b"%d" % posix.getpid()
    try:
        posix.execve(path, [path, *words], environment)
    except OSError as error:
        posix.write(
            2, f"bayplan: cannot run {path}: {error.strerror}; run `bayplan install` again\n".encode()
        )
        posix._exit(127)


def run(path: str, words: list[str]) -> int:
    """Returns the wait status. Signals to this process go to the runtime meanwhile."""
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _FORWARDED)
    # If SIGCHLD is ignored, there is no status to wait for.
    old_sigchld = _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    child = posix.fork()
    if child == 0:
        _signal.signal(_signal.SIGCHLD, old_sigchld)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        exec_runtime(path, words)
    old_handlers = {
        number: _signal.signal(number, lambda got, _: posix.kill(child, got)) for number in _FORWARDED
    }
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    # Not reaped yet, so that its pid is still its own for as long as signals are sent there.
    posix.waitid(posix.P_PID, child, posix.WEXITED | posix.WNOWAIT)
    for number, handler in old_handlers.items():
        _signal.signal(number, handler)
    return posix.waitpid(child, 0)[1]


def exit_with(status: int) -> "NoReturn":
    """Ends this process as the runtime has ended: with its exit status, or by its signal."""
    if posix.WIFSIGNALED(status):
        number = posix.WTERMSIG(status)
        if number != _signal.SIGKILL:
            _signal.signal(number, _signal.SIG_DFL)
        posix.kill(posix.getpid(), number)
    posix._exit(posix.WEXITSTATUS(status) if posix.WIFEXITED(status) else 128 + posix.WTERMSIG(status))
