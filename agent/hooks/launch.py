"""Starts a module in `python -I -S`. A container may be waiting, so this imports very little."""

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

ROOT = os.path.abspath(f"{__file__}/../../..")


def isolated_command(module: str, python: str = sys.executable, root: str = ROOT) -> list[str]:
    """The command that passes whatever follows it to the module's `main`."""
    # Without site, nothing finds the package. Its folder goes last, so as not to hide the standard library.
    bootstrap = (
        f"import sys; sys.path.append(sys.argv[1]); from {module} import main; sys.exit(main(sys.argv[2:]))"
    )
    return [python, "-I", "-S", "-c", bootstrap, root]


def command(nri_socket: str, run_dir: str, state_dir: str, agent_command: list[str] | None) -> list[str]:
    relay = [*isolated_command("agent.hooks.relay.main"), nri_socket, run_dir, state_dir]
    if not agent_command:
        return relay
    import shutil

    # The relay cannot search PATH without the os module.
    return [*relay, shutil.which(agent_command[0]) or agent_command[0], *agent_command[1:]]


def exec_relay(nri_socket: str, run_dir: str, state_dir: str, agent_command: list[str] | None) -> "NoReturn":
    """Execs the relay. With a command it also holds the agent's sockets and starts the agent on demand."""
    arguments = command(nri_socket, run_dir, state_dir, agent_command)
    sys.stdout.flush()
    sys.stderr.flush()
    # These wait until the relay can handle them, so that an early one still ends it cleanly.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, (_signal.SIGTERM, _signal.SIGINT))
    # Left alone, glibc raises this threshold after a large Synchronize and then keeps the freed megabytes.
    # Any other locale would stay mapped, and in this one Python uses UTF-8 by itself.
    os.execve(
        arguments[0], arguments, {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(128 << 10), "LC_ALL": "C"}
    )
