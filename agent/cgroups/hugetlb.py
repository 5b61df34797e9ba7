"""A pod's huge pages, which only its cgroup tells: the kubelet leaves them out of a sandbox's totals."""

from collections.abc import Iterable

from agent import files
from agent.cgroups.tree import Tree

_UNLIMITED = 1 << 62  # cgroup v1 spells "max" as a number


def limits(tree: Tree, cgroup: str, kinds: Iterable[str]) -> dict[str, int]:
    """Bytes by kind of memory."""
    found = {}
    for kind in kinds if tree.version and cgroup else ():
        size = kind.removeprefix("hugepages-").replace("i", "B")
        name = f"hugetlb.{size}.{'max' if tree.version == 2 else 'limit_in_bytes'}"
        text = files.read(tree.file(cgroup, name)) or ""
        if text.isdigit() and 0 < int(text) < _UNLIMITED:
            found[kind] = int(text)
    return found
