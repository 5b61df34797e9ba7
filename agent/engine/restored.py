"""Finds the containers that run without a start event, as those that CRIU restores do.

containerd reports its creation and no start. CRI-O does not even confirm the creation.
"""

from collections.abc import Iterable

from agent.cgroups.tree import Tree
from agent.placement.records import STARTED, Grant

# An ordinary container has its first process shortly before its start event.
_START_SECONDS = 5


def running(tree: Tree, grants: Iterable[Grant], now: float) -> list[Grant]:
    return [
        grant
        for grant in grants
        if grant.phase != STARTED and now - grant.since > _START_SECONDS and tree.threads(grant.cgroup)
    ]
