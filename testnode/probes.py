"""What the guest's kernel says about a container. Nothing here asks bayplan."""

import re
from typing import NamedTuple

from testnode.node import Node


class Seen(NamedTuple):
    pid: int
    cpus: set[int]
    mems: set[int]
    memlock: str
    cgroup: str  # the container's own folder; on cgroup v1, in the cpuset hierarchy
    quota: str  # "max" if there is none, on cgroup v1 too
    pod_quota: str


def numbers(listed: str) -> set[int]:
    ranges = [[int(end) for end in part.split("-")] for part in listed.strip().split(",") if part]
    return {number for ends in ranges for number in range(ends[0], ends[-1] + 1)}


def container(node: Node, pod: str, name: str) -> Seen:
    pid = node.pid(pod, name)
    text = node.sh(f"""
        echo "$(</proc/{pid}/status)"; echo "$(</proc/{pid}/limits)"
        if test -d /sys/fs/cgroup/cpuset; then
            own=$(</proc/{pid}/cpuset); own=${{own%/container}}
            cpuset=/sys/fs/cgroup/cpuset$own cpu=/sys/fs/cgroup/cpu$own file=cpu.cfs_quota_us
        else
            own=$(</proc/{pid}/cgroup); own=/sys/fs/cgroup${{own#0::}}
            cpuset=${{own%/container}} cpu=$cpuset file=cpu.max
        fi
        echo "cgroup: $cpuset"; echo "quota: $(<$cpu/$file)"; echo "pod: $(<$cpu/../$file)"
    """)

    def field(label: str) -> str:
        return re.findall(rf"^{label}\s+(\S+)", text, re.MULTILINE)[0]

    cpus, mems = numbers(field("Cpus_allowed_list:")), numbers(field("Mems_allowed_list:"))
    quota, pod_quota = (field(label).replace("-1", "max") for label in ("quota:", "pod:"))
    return Seen(pid, cpus, mems, field("Max locked memory"), field("cgroup:"), quota, pod_quota)


def unbalanced(node: Node) -> set[int]:
    """The CPUs that are in no scheduler domain."""
    blocks = re.split(r"^cpu", node.sh("cat /proc/schedstat"), flags=re.MULTILINE)[1:]
    return {int(block.split()[0]) for block in blocks if "\ndomain" not in block}


def exclusive_lists(node: Node) -> str:
    """Every cpuset.cpus.exclusive that is not empty."""
    return node.sh("grep -rs . /sys/fs/cgroup/kubepods* --include cpuset.cpus.exclusive", check=False)


def agent_pid(node: Node) -> int:
    """Zero if no agent process exists."""
    return int(node.sh("pgrep -f 'agent[.]daemon' || echo 0").split()[0])
