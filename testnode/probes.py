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


def _bits(mask: str) -> set[int]:
    value = int(mask.replace(",", ""), 16)
    return {cpu for cpu in range(value.bit_length()) if value >> cpu & 1}


# It starts no process, since each one is slow under emulation.
_DESCRIBE_PID = """
    show() { text=; read -rd '' text <$2 || test -n "$text"; echo "$1 $text"; }
    echo "pid: $pid"; show status: /proc/$pid/status; show limits: /proc/$pid/limits
    if test -d /sys/fs/cgroup/cpuset; then
        read -r own </proc/$pid/cpuset; own=${own%/container}
        cpuset=/sys/fs/cgroup/cpuset$own cpu=/sys/fs/cgroup/cpu$own file=cpu.cfs_quota_us
    else
        read -r own </proc/$pid/cgroup; own=/sys/fs/cgroup${own#0::}
        cpuset=${own%/container} cpu=$cpuset file=cpu.max
    fi
    echo "cgroup: $cpuset"; show quota: $cpu/$file; show pod: $cpu/../$file
"""


def container(node: Node, pod: str, name: str) -> Seen:
    return _seen(node.sh(node.pid_script(pod, name) + _DESCRIBE_PID))


def process(node: Node, pid: int) -> Seen:
    return _seen(node.sh(f"pid={pid}{_DESCRIBE_PID}"))


def _seen(text: str) -> Seen:
    def field(label: str) -> str:
        return re.findall(rf"^{label}\s+(\S+)", text, re.MULTILINE)[0]

    cpus, mems = numbers(field("Cpus_allowed_list:")), numbers(field("Mems_allowed_list:"))
    quota, pod_quota = (field(label).replace("-1", "max") for label in ("quota:", "pod:"))
    return Seen(
        int(field("pid:")), cpus, mems, field("Max locked memory"), field("cgroup:"), quota, pod_quota
    )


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


def domains(node: Node) -> dict[int, set[int]]:
    """For each CPU, those that the scheduler balances it with."""
    found = {}
    for block in re.split(r"^cpu", node.sh("cat /proc/schedstat"), flags=re.MULTILINE)[1:]:
        spans = re.findall(r"^domain\d+ (?:[A-Z]+ )?([0-9a-f]+) ", block, re.MULTILINE)
        found[int(block.split()[0])] = {cpu for span in spans for cpu in _bits(span)}
    return found


def movable_interrupts(node: Node) -> set[int]:
    """Where new interrupts go, and those that exist and that the kernel lets anyone move."""
    default, *lists = node.sh("""
        cat /proc/irq/default_smp_affinity
        for file in /proc/irq/*/smp_affinity_list; do
            read cpus <$file
            if { echo $cpus >$file; } 2>/dev/null; then echo $cpus; fi
        done
    """).split()
    assert lists, "the guest has no interrupt that can be moved"
    return numbers(",".join(lists)) | _bits(default)


def affinity(node: Node, unit: str) -> set[int]:
    pid = f"$(systemctl show --value -p MainPID {unit})"
    return numbers(node.sh(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1])


def host_affinities(node: Node) -> set[int]:
    """Where process 1, the kubelet, the runtime and this very shell may run."""
    script = f"""
        for pid in 1 $$ $(systemctl show --value -p MainPID kubelet {node.runtime}); do
            grep -hs Cpus_allowed_list /proc/$pid/task/*/status || true
        done
    """
    return numbers(",".join(node.sh(script).split()[1::2]))


def workqueue_cpus(node: Node) -> set[int]:
    """Those that the unbound workqueues would have without any partition. It needs Linux 6.8."""
    return _bits(node.sh("tr -d , </sys/devices/virtual/workqueue/cpumask_requested"))


# Linux names the flags PF_KTHREAD and PF_NO_SETAFFINITY.
_MOVABLE_THREADS = """
    for folder in /proc/[0-9]*; do
        read -r stat <$folder/stat || continue
        set -- ${stat##*) }
        (( ($7 & 0x4200000) == 0x200000 )) || continue
        status=; read -rd '' status <$folder/status || true
        [[ $status =~ Cpus_allowed_list:.([0-9,-]+) ]] && echo "${BASH_REMATCH[1]} ${stat%) *})"
    done 2>/dev/null; true
"""


def movable_kernel_threads(node: Node) -> dict[str, set[int]]:
    """The affinity of each, by "PID (NAME)"."""
    lines = (line.partition(" ") for line in node.sh(_MOVABLE_THREADS).splitlines())
    return {thread: numbers(cpus) for cpus, _, thread in lines}


def kernel_work_masks(node: Node) -> dict[str, set[int]]:
    """The CPUs of the unbound workqueues, of the watchdog and of each RPS mask of the host, by file."""
    text = node.sh("""
        cd /; grep -s . proc/sys/{kernel/watchdog_cpumask,net/core/rps_default_mask} \
            sys/devices/virtual/workqueue/cpumask sys/class/net/{lo,eth*}/queues/rx-*/rps_cpus || true
    """)
    lines = (line.partition(":") for line in text.splitlines())
    return {path: numbers(value) if "watchdog" in path else _bits(value) for path, _, value in lines}


def host_settings(node: Node) -> list[str]:
    """Every file and unit that outlasts a pod and that tuning could change."""
    return node.sh("""
        shopt -s nullglob; cd /sys/fs/cgroup
        files=(/proc/irq/{default_smp_affinity,*/smp_affinity_list} /proc/sys/kernel/sched_rt_runtime_us)
        files+=(/sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us)
        for folder in {./,cpuset/}{,*.slice/,kubepods/,kubepods*/*{burstable,besteffort}*/}; do
            files+=($folder/cpuset.{cpus,cpus.exclusive,sched_load_balance})
        done
        grep -s . "${files[@]}" || true  # systemd removes a cpuset's files when it needs none
        echo cpuset/*/; grep -h Cpus_allowed: /proc/{1,$$}/status
        systemctl show -p AllowedCPUs kubepods-{burstable,besteffort}.slice
    """).splitlines()
