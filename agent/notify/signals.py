"""Signals a container's main process, and never another that has reused its pid."""

import errno
import os

from agent import system_calls
from agent.cgroups.tree import Tree
from agent.errors import SetupError


def send(tree: Tree, cgroup: str, pid: int, number: int) -> None:
    """The pidfd comes first. If its process still lives to be signalled, it had the pid during the check.

    The cgroup says whose a process is, whichever pid namespace the pod shares. crun, and a systemd in the
    container, keep the main process further down.
    """
    try:
        descriptor = system_calls.pidfd_open(pid)
        try:
            if not any(pid in tree.threads(each, below=False) for each in tree.walk(cgroup)):
                raise SetupError(
                    f"process {pid} is not in the container's cgroup, so it got no signal; "
                    "if the container runs in a virtual machine, use a command"
                )
            system_calls.pidfd_send_signal(descriptor, number)
        finally:
            os.close(descriptor)
    except ProcessLookupError:
        raise SetupError("its main process has ended") from None
    except OSError as error:
        remedy = "use Linux 5.3 or later, or a command" if error.errno == errno.ENOSYS else "use a command"
        raise SetupError(f"process {pid} cannot be signalled: {error.strerror}; {remedy}") from None
