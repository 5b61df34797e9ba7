"""The advice on boot parameters, for named machines of 16 CPUs whose siblings are 2k and 2k+1."""

import re
from typing import NamedTuple

import pytest

from agent.doctor import boot_advice
from agent.doctor.boot_advice import Boot
from agent.host import command_line
from agent.placement.pools import Pools
from agent.policy.config import Config, Cpu
from agent.policy.cpu_pools import CpuPool
from agent.policy.tuning import Tuning
from agent.topology import cpulist, sysfs
from tests.fakes.machines import CPU, put, write_sysfs

ALL_THREE = "nohz_full=2-15 rcu_nocbs=2-15 isolcpus=managed_irq,2-15"
OLD = (5, 15)


class Node(NamedTuple):
    """`isolated` and `tickless` are as sysfs has them. None is a kernel without CONFIG_NO_HZ_FULL."""

    line: str = ""
    reserved: str = "0-1"
    isolated: str = ""
    tickless: str | None = ""
    version: tuple = (6, 12)
    host_millicpus: int = 0
    offline: str = ""
    adjacent: bool = True


def pools_of(node, root):
    write_sysfs(root, isolated=node.isolated, offline=node.offline, adjacent=node.adjacent)
    put(root, f"{CPU}/nohz_full", node.tickless or "(null)")
    cpu = Cpu(reserved=cpulist.parse(node.reserved), host_millicpus=node.host_millicpus)
    return Pools.configured(sysfs.read(str(root)), Config(cpu=cpu))


def advice(node, root):
    boot = Boot(f"root=/dev/sda1 {node.line} quiet", 15, can_stop_tick=node.tickless is not None)
    return list(boot_advice.findings(boot, node.version, pools_of(node, root)))


def advised_line(findings):
    return "".join(re.findall("boot with `(.*?)`", " ".join(each.remedy for each in findings)))


def booted(node, line):
    """The node with this line, none of whose lists may be in conflict."""
    lists = {}
    for name, flags, cpus in re.findall("(nohz_full|isolcpus)=((?:[a-z_]+,)*)([0-9][-,0-9]*)", line):
        for kind in ["nohz"] if name == "nohz_full" else flags.split(",")[:-1] or ["domain"]:
            assert lists.setdefault(kind, cpus) == cpus
    assert node.version > OLD or node is MACHINES["old, with a backport"][0] or len(set(lists.values())) == 1
    tickless = None if node.tickless is None else lists.get("nohz", "")
    return node._replace(line=line, isolated=lists.get("domain", ""), tickless=tickless)


MACHINES = {
    "plain": (Node(), ALL_THREE),
    "siblings far apart": (
        Node(reserved="0,8", adjacent=False),
        "nohz_full=1-7,9-15 rcu_nocbs=1-7,9-15 isolcpus=managed_irq,1-7,9-15",
    ),
    "nothing reserved": (Node(reserved=""), ALL_THREE),
    "an amount reserved": (Node(reserved="", host_millicpus=3000), ALL_THREE.replace("2-", "4-")),
    "boot CPU not reserved": (Node(reserved="14-15"), ALL_THREE.replace("2-15", "1-13")),
    "only the tick": (Node("nohz_full=2-15", tickless="2-15"), "nohz_full=2-15 isolcpus=managed_irq,2-15"),
    "short lists": (
        Node("isolcpus=managed_irq,8-15 nohz_full=8-15 rcu_nocbs=8-15", tickless="8-15"),
        ALL_THREE,
    ),
    "a listed CPU is offline": (
        Node("nohz_full=8-15", tickless="8-15", offline="15"),
        "nohz_full=2-15 rcu_nocbs=2-14 isolcpus=managed_irq,2-14",
    ),
    "a list has the reserved CPUs": (
        Node("nohz_full=8-15", reserved="14-15", tickless="8-15"),
        "nohz_full=1-13 rcu_nocbs=1-15 isolcpus=managed_irq,1-13",
    ),
    "a bare isolcpus": (Node("isolcpus=12-15", isolated="12-15"), f"isolcpus=12-15 {ALL_THREE}"),
    "every flag on a few CPUs": (
        Node("isolcpus=nohz,domain,managed_irq,12-15", isolated="12-15", tickless="12-15"),
        f"isolcpus=domain,12-15 {ALL_THREE}",
    ),
    "every flag but nohz": (
        Node("isolcpus=domain,managed_irq,2-15", isolated="2-15"),
        "isolcpus=domain,managed_irq,2-15 nohz_full=2-15 rcu_nocbs=2-15",
    ),
    "no CONFIG_NO_HZ_FULL": (Node(tickless=None), "rcu_nocbs=2-15 isolcpus=managed_irq,2-15"),
    "no CONFIG_NO_HZ_FULL, so isolcpus is ignored": (
        Node("isolcpus=nohz,domain,managed_irq,2-15", tickless=None),
        "rcu_nocbs=2-15 isolcpus=managed_irq,2-15",
    ),
    "old": (Node(version=OLD), ALL_THREE),
    "old, with a longer list": (
        Node("nohz_full=1-15", tickless="1-15", version=OLD),
        "nohz_full=1-15 isolcpus=managed_irq,1-15",
    ),
    "old, with isolated CPUs": (
        Node("isolcpus=12-15", isolated="12-15", version=OLD),
        "isolcpus=12-15 nohz_full=12-15 rcu_nocbs=2-15 isolcpus=managed_irq,12-15",
    ),
    "old, with lists in conflict": (
        Node("nohz_full=2-15 isolcpus=managed_irq,1-15", tickless="2-15", version=OLD),
        "nohz_full=2-15 isolcpus=managed_irq,2-15",
    ),
    "old, with an ignored isolcpus": (
        Node("nohz_full=8-15 isolcpus=2-15", tickless="8-15", version=OLD),
        ALL_THREE,
    ),
    "old, with a backport": (
        Node("isolcpus=12-15 nohz_full=8-15", isolated="12-15", tickless="8-15", version=(5, 14)),
        f"isolcpus=12-15 {ALL_THREE}",
    ),
}


@pytest.mark.parametrize("name", MACHINES)
def test_the_line_is_exact_leaves_the_pools_alone_and_needs_no_second_boot(name, tmp_path):
    node, expected = MACHINES[name]
    line = advised_line(advice(node, tmp_path))
    assert line == expected
    after = booted(node, line)
    assert advised_line(advice(after, tmp_path)) == ""
    old, new = pools_of(node, tmp_path), pools_of(after, tmp_path)
    assert (new.isolated, new.ordinary) == (old.isolated, old.ordinary)


@pytest.mark.parametrize(
    "node",
    [
        Node(ALL_THREE, tickless="2-15"),
        Node(ALL_THREE, tickless="2-15", reserved=""),
        Node("isolcpus=nohz,domain,managed_irq,2-N", isolated="2-15", tickless="2-15", version=OLD),
        Node(reserved="0-15"),
    ],
)
def test_it_is_silent_when_nothing_is_left_to_move(node, tmp_path):
    assert advice(node, tmp_path) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("plain", "leaves the tick, RCU callbacks and managed interrupts on CPUs 2-15; only"),
        ("plain", "system calls slower on CPUs 2-15, for shared containers too"),
        ("only the tick", "leaves managed interrupts on CPUs 2-15; only"),
        ("every flag on a few CPUs", "on CPUs 2-11; only"),
        ("every flag on a few CPUs", "in place of `isolcpus=nohz,domain,managed_irq,12-15`"),
        ("nothing reserved", "reserve CPUs 0-1 too"),
        ("boot CPU not reserved", "CPU 0 is left out"),
        ("no CONFIG_NO_HZ_FULL", "cannot stop the tick on CPUs 2-15"),
        ("old, with isolated CPUs", "leaves the tick and managed interrupts on CPUs 2-11, as it takes no"),
    ],
)
def test_it_names_what_is_left_and_what_the_change_costs(name, words, tmp_path):
    assert words in " ".join(f"{it.message} {it.remedy}" for it in advice(MACHINES[name][0], tmp_path))


def test_a_line_that_the_kernel_has_not_followed_is_not_advised_again(tmp_path):
    (finding,) = advice(Node(ALL_THREE), tmp_path)
    assert finding.remedy.startswith(f"the kernel has not followed `{ALL_THREE}`")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("nohz-full=2-N", ["2-15"]),
        ("rcu_nocbs=all rcu_nocbs", ["0-15", ""]),
        ('isolcpus="managed_irq,1,4-15:2/4"', ["1,4-5,8-9,12-13"]),
        ("nohz_full=9-2 nohz_full=x nohz_full=0-7:1/0", ["", "", ""]),
        ('other="a nohz_full=1" -- nohz_full=2', []),
    ],
)
def test_the_command_line_is_read_as_the_kernel_reads_it(line, expected):
    assert [cpulist.render(each.cpus) for each in command_line.parse(line, 15)] == expected


@pytest.mark.parametrize("by", ["", "permission", "profile", "container"])
def test_doctor_advises_only_a_node_that_has_the_setting_and_stays_healthy(host, cri, cluster, bayplan, by):
    put(host.root, "proc/cmdline", "root=/dev/sda1")
    put(host.root, f"{CPU}/nohz_full", "")
    if by in ("profile", "container"):
        host.configure("[profiles.ran]\nkernel_work = false\nmatch.namespaces = ['default']")
    if by == "container":
        cluster.run("ran", 2)
        host.configure()
    if by == "permission":
        host.configure('tuning.allow = ["kernel-work"]')
    status, report = bayplan("doctor", "--json")
    levels = [each["level"] for each in report["findings"] if each["check"] == "boot"]
    assert (status, report["healthy"], levels) == (0, True, ["advice"] if by else [])
    assert (f"remedy: boot with `{ALL_THREE}`" in bayplan("doctor")[1]) == bool(by)


@pytest.mark.parametrize(("kernel_work", "quiet"), [(True, "2-11"), (False, "2-15")])
def test_a_fixed_pool_is_left_out_unless_it_turns_kernel_work_off(tmp_path, kernel_work, quiet):
    pool = CpuPool(cpulist.parse("12-15"), tuning=Tuning(kernel_work=kernel_work))
    pools = pools_of(Node(), tmp_path)._replace(named={"media": pool})
    found = boot_advice.findings(Boot("quiet", 15, can_stop_tick=True), (6, 12), pools)
    assert advised_line(found) == ALL_THREE.replace("2-15", quiet)
