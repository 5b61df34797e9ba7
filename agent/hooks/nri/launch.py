"""The step from the full command line program into the relay's lean interpreter."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

ROOT = str(Path(__file__).parents[3])


def lean(module: str, python: str = sys.executable, root: str = ROOT) -> list[str]:
    """The command that passes whatever follows it to the module's `main`."""
    # Without site, nothing finds the package. Its folder goes last, so as not to hide the standard library.
    bootstrap = (
        f"import sys; sys.path.append(sys.argv[1]); from {module} import main; sys.exit(main(sys.argv[2:]))"
    )
    return [python, "-I", "-S", "-c", bootstrap, root]


def command(nri_socket: str, run_dir: str, state_dir: str, agent_command: list[str] | None) -> list[str]:
    # The relay cannot search PATH without the os module.
    agent = [shutil.which(agent_command[0]) or agent_command[0], *agent_command[1:]] if agent_command else []
    return [*lean("agent.hooks.nri.relay"), nri_socket, run_dir, state_dir, *agent]


def exec_relay(nri_socket: str, run_dir: str, state_dir: str, agent_command: list[str] | None) -> NoReturn:
    """Becomes the relay. With a command it also holds the agent's sockets and starts the agent on demand."""
    arguments = command(nri_socket, run_dir, state_dir, agent_command)
    sys.stdout.flush()
    sys.stderr.flush()
    # These wait until the relay can handle them, so that an early one still ends it cleanly.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    # Left alone, glibc raises this threshold after a large Synchronize and then keeps the freed megabytes.
    os.execve(arguments[0], arguments, {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(128 << 10)})
