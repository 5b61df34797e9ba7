"""The scheduler's settings for single threads. A thread may end at any moment, which is no error."""

import contextlib
import os
from collections.abc import Iterable

from agent.policy.tuning import OFF, Realtime
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_POLICIES = {"fifo": os.SCHED_FIFO, "rr": os.SCHED_RR}


def affinity(thread: int) -> Mask:
    try:
        return cpulist.of(os.sched_getaffinity(thread))
    except ProcessLookupError:
        return 0


def set_affinity(thread: int, cpus: Mask) -> None:
    with contextlib.suppress(OSError):  # the kernel keeps its own threads where they are
        os.sched_setaffinity(thread, cpulist.members(cpus))


def schedule(threads: Iterable[int], realtime: Realtime) -> None:
    """Raises OSError."""
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setscheduler(thread, _POLICIES[realtime.policy], os.sched_param(realtime.priority))


def scheduling(thread: int) -> str:
    """As an annotation would spell it. Empty if the thread is gone."""
    try:
        policy = os.sched_getscheduler(thread) & ~os.SCHED_RESET_ON_FORK
        priority = os.sched_getparam(thread).sched_priority
    except ProcessLookupError:
        return ""
    return next((str(Realtime(name, priority)) for name, it in _POLICIES.items() if it == policy), OFF)
