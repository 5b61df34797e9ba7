"""The switch that lets every container through: an empty file, which even a full disk has room for.

The one in the run directory is for now, the one in the state directory for after a reboot. The relay and the
OCI clients import this, so it imports only modules in C.
"""

import posix

ON = "bypass"
# In the run directory. It overrules a file in the state directory that could not be removed.
OFF = "bypass-off"


def is_on(run_dir: str, state_dir: str) -> bool:
    return Switch(run_dir, state_dir).is_on()


def is_kept(state_dir: str) -> bool:
    """Whether it will be on after a reboot."""
    return posix.access(f"{state_dir}/{ON}", posix.F_OK)


class Switch:
    """For checking often. The state directory's disk may stall, so it is read only while it has the file."""

    def __init__(self, run_dir: str, state_dir: str) -> None:
        self._on, self._off, self._state_dir = f"{run_dir}/{ON}", f"{run_dir}/{OFF}", state_dir
        self._kept = True

    def is_on(self) -> bool:
        if posix.access(self._on, posix.F_OK):
            return True
        if self._kept:
            self._kept = not posix.access(self._off, posix.F_OK) and is_kept(self._state_dir)
        return self._kept
