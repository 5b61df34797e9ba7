"""What systemd does for the agent, for `bayplan serve`: hold its sockets, start it, end it if it hangs."""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys
import time

from agent.errors import SetupError
from agent.hooks import protocol
from agent.hooks.relay import sockets
from agent.hooks.relay.backoff import NEVER, Backoff

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LOCK = "serve.lock"
# Meant for the relay alone. An agent that inherited the first would report readiness in the relay's name.
_NOT_INHERITED = (b"NOTIFY_SOCKET", b"MALLOC_MMAP_THRESHOLD_", b"LC_ALL")
_GRACE = 5.0
# Keeps an agent that exits with status 0 without accepting its connection from being started in a tight loop.
_SHORTEST_START_INTERVAL = 0.05
# While a request is open, the agent is checked this often. It hangs if it has not run since the last check.
CHECK_EVERY = 30.0


class Supervisor:
    """Owns the run directory from construction until `close`. Raises SetupError if it cannot."""

    def __init__(self, run_dir: str, command: list[str], log: "Callable[[str], None]") -> None:
        self._command, self._log = command, log
        self._paths = [f"{run_dir}/{name}" for name in (protocol.SOCKET, protocol.CONTROL_SOCKET)]
        self._pid = 0
        self._started_at = self._checked_at = self._aborted_at = 0.0
        self._ticks = b""
        self._backoff = Backoff(0.05, 5.0)
        try:
            _make_directory(run_dir)
            # The lock goes with this process, however it ends, and no child inherits it.
            lock = posix.open(f"{run_dir}/{LOCK}", posix.O_RDWR | posix.O_CREAT, 0o600)
            if not _acquire(lock) or any(map(_is_served, self._paths)):
                raise SetupError(
                    f"another bayplan already serves {run_dir}; stop it, or choose another paths.run_dir"
                )
            self._listeners = [_listen(path) for path in self._paths]
        except OSError as error:
            raise SetupError(
                f"cannot create the sockets in {run_dir} ({error}); set paths.run_dir to a short path that "
                "this user may write"
            ) from None

    @property
    def is_running(self) -> bool:
        return bool(self._pid)

    def watch_at(self) -> float:
        """From when a readable socket is a reason to `start`."""
        return (
            NEVER if self._pid else max(self._backoff.ready_at, self._started_at + _SHORTEST_START_INTERVAL)
        )

    def descriptors(self) -> list[int]:
        return [listener.fileno() for listener in self._listeners]

    def start(self, now: float) -> None:
        self._started_at = now
        try:
            self._pid = posix.fork()
        except OSError as error:
            self._log(f"cannot start the agent ({error.strerror}); trying again")
            self._backoff.fail(now)
            return
        if not self._pid:
            try:
                self._exec_agent()
            except OSError as error:
                self._log(f"cannot run {self._command[0]} ({error.strerror}); install bayplan again")
            finally:
                posix._exit(127)

    def check_at(self, silent_since: float) -> float:
        """When `supervise` is due. That is never while no request is open."""
        return max(silent_since, self._started_at, self._checked_at) + CHECK_EVERY if self._pid else NEVER

    def supervise(self, silent_since: float, now: float) -> None:
        if now < self.check_at(silent_since):
            return
        since, ticks = max(silent_since, self._started_at), _ticks(self._pid)
        stuck = self._checked_at > since and ticks == self._ticks
        self._checked_at, self._ticks = now, ticks
        if self._aborted_at > self._started_at:
            posix.kill(self._pid, _signal.SIGKILL)
        elif stuck or now - since > protocol.LONGEST_WORK:
            self._log(f"the agent has not answered for {now - since:.0f} seconds; aborting it")
            self._aborted_at = now
            # It logs its stack, even if it has been stopped.
            posix.kill(self._pid, _signal.SIGABRT)
            posix.kill(self._pid, _signal.SIGCONT)

    def on_healthy(self) -> None:
        self._backoff.reset()

    def reap(self, now: float) -> None:
        pid, status = posix.waitpid(self._pid, posix.WNOHANG) if self._pid else (0, 0)
        if not pid:
            return
        self._pid = 0
        if code := posix.waitstatus_to_exitcode(status):
            how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
            self._log(f"the agent {how}; it starts again on demand")
            self._backoff.fail(now)
        else:
            self._backoff.reset()

    def close(self) -> None:
        for path in self._paths:
            sockets.remove(path)
        if not self._pid:
            return
        posix.kill(self._pid, _signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while not posix.waitpid(self._pid, posix.WNOHANG)[0]:
            if time.monotonic() > deadline:
                self._log(f"the agent ignored SIGTERM for {_GRACE:.0f} seconds; killing it")
                posix.kill(self._pid, _signal.SIGKILL)
                deadline = NEVER
            time.sleep(0.01)

    def _exec_agent(self) -> None:
        # Until the exec, a signal for the agent would otherwise be taken as one for the relay.
        _signal.set_wakeup_fd(-1)
        for number in (_signal.SIGTERM, _signal.SIGINT):
            _signal.signal(number, _signal.SIG_DFL)
        # Both listeners lie above 4: the standard streams, the signal pipe and the lock came first.
        for target, source in enumerate(self.descriptors(), 3):
            posix.dup2(source, target)
        environment = {key: value for key, value in posix.environ.items() if key not in _NOT_INHERITED}
        environment[b"LISTEN_FDS"] = b"2"
        environment[b"LISTEN_FDNAMES"] = b"events:control"
        environment[b"LISTEN_PID"] = b"%d" % posix.getpid()
        environment[b"BAYPLAN_PARENT"] = b"%d" % posix.getppid()
        posix.execve(self._command[0], self._command, environment)


def _make_directory(path: str, mode: int = 0o700) -> None:
    if not posix.access(path, posix.F_OK):
        if parent := path.rstrip("/").rpartition("/")[0]:
            _make_directory(parent, 0o755)
        posix.mkdir(path, mode)


def _acquire(lock: int) -> bool:
    try:
        posix.lockf(lock, posix.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_served(path: str) -> bool:
    """Whether the socket's maker still lives: systemd takes no lock, and an orphaned agent is no owner."""
    probe = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
    try:
        probe.connect(path)
        credentials = probe.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        posix.kill(int.from_bytes(credentials[:4], sys.byteorder), 0)
    except (FileNotFoundError, ConnectionRefusedError, ProcessLookupError):
        return False
    except (BlockingIOError, PermissionError):
        pass
    finally:
        probe.close()
    return True


def _listen(path: str) -> _socket.socket:
    listener = sockets.bind(path)
    listener.listen(_socket.SOMAXCONN)
    return listener


def _ticks(pid: int) -> bytes:
    """Changes whenever the process has had some CPU time."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return b" ".join(file.readall().rpartition(b")")[2].split()[11:13])
    except OSError:
        return b""
