"""Keeps a created container from running, for a runtime that ignores the refusal of a start.

The relay uses this too, so it imports nothing that is written in Python.
"""

import posix

_SIGKILL = 9


def halt(lists: list[str]) -> str:
    """`lists` are its cgroup.procs files. Returns what went wrong, if anything."""
    for path in lists:
        try:
            with open(path, "rb") as file:
                pids = [int(word) for word in file.read().split()]
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            return str(error)
        for pid in filter(None, pids):  # one in another namespace is listed as 0, which means "my group"
            try:
                posix.kill(pid, _SIGKILL)
            except ProcessLookupError:
                continue
            except OSError as error:
                return str(error)
    return ""
