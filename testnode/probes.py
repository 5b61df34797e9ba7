"""What the guest's kernel says about a container. Nothing here asks bayplan."""

import re
from typing import NamedTuple

from testnode.node import Node


class Seen(NamedTuple):
    pid: int
    cpus: set[int]
    mems: set[int]
    memlock: str
    cgroup: str  # the container's own folder
    quota: str
    pod_quota: str


def numbers(listed: str) -> set[int]:
    ranges = [[int(end) for end in part.split("-")] for part in listed.strip().split(",") if part]
    return {number for ends in ranges for number in range(ends[0], ends[-1] + 1)}


def container(node: Node, pod: str, name: str) -> Seen:
    pid = node.pid(pod, name)
    text = node.sh(f"""
        echo "$(</proc/{pid}/status)"; echo "$(</proc/{pid}/limits)"
        own=$(</proc/{pid}/cgroup); own=/sys/fs/cgroup${{own#0::}}; own=${{own%/container}}
        echo "cgroup: $own"; echo "quota: $(<$own/cpu.max)"; echo "pod: $(<$own/../cpu.max)"
    """)

    def field(label: str) -> str:
        return re.findall(rf"^{label}\s+(\S+)", text, re.MULTILINE)[0]

    cpus, mems = numbers(field("Cpus_allowed_list:")), numbers(field("Mems_allowed_list:"))
    return Seen(pid, cpus, mems, field("Max locked memory"), field("cgroup:"), field("quota:"), field("pod:"))


def unbalanced(node: Node) -> set[int]:
    """The CPUs that are in no scheduler domain."""
    blocks = re.split(r"^cpu", node.sh("cat /proc/schedstat"), flags=re.MULTILINE)[1:]
    return {int(block.split()[0]) for block in blocks if "\ndomain" not in block}


def exclusive_lists(node: Node) -> str:
    """Every cpuset.cpus.exclusive that is not empty."""
    return node.sh("grep -rs . /sys/fs/cgroup/kubepods.slice --include cpuset.cpus.exclusive", check=False)


def agent_pid(node: Node) -> int:
    """Zero if no agent process exists."""
    return int(node.sh("pgrep -f 'agent[.]daemon' || echo 0").split()[0])
