"""The slice that bayplan's own units are in."""

from agent import files
from agent.cgroups.tree import Tree

NAME = "system-bayplan.slice"
CGROUP = f"/system.slice/{NAME}"


def threads(tree: Tree) -> list[int]:
    if tree.version != 1:
        return tree.threads(CGROUP)
    folder = tree.folder(CGROUP, "systemd")  # systemd makes no cpusets there
    lists = (files.read(f"{folder}/{unit}/tasks") or "" for unit in files.names(folder))
    return [int(word) for text in lists for word in text.split()]
