"""Keeps a process of bayplan's units off the pinned CPUs on cgroup v1, where systemd has no cpusets.

It runs before any other import, so it imports only modules in C. `daemon/confinement.py` has the rest.
"""

import posix

FILE = "unpinned-cpus"  # in the run directory: their numbers, with spaces between. Only cgroup v1 has it.


def keep_off_pinned_cpus() -> None:
    """Only a unit names the file. So a command from a shell is left alone, and so is all that it starts."""
    if path := posix.environ.get(b"BAYPLAN_UNPINNED_CPUS"):
        try:
            with open(path, "rb", buffering=0) as file:
                posix.sched_setaffinity(0, map(int, file.readall().split()))
        except (OSError, ValueError):
            return  # nothing has been pinned, or all of those CPUs are offline
