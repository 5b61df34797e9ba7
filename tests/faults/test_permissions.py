"""Neither a pod's author nor a local user gets what the configuration withholds."""

import contextlib
import logging
import os
import socket
import stat
import subprocess
import sys

import pytest

from agent.policy import settings
from agent.topology import cpulist
from tests.fakes.cluster import Cluster, cpus, quota
from tests.fakes.host import DirectRuntime
from tests.fakes.kernel import CgroupCluster, Kernel, cgroup_of
from tests.fakes.machines import CPU, put
from tests.fakes.runtime import PATIENCE, FakeRuntime, Refused
from tests.faults import annotation_samples

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root makes device nodes, or becomes nobody")

NOBODY = 65534
# Numbers from the range for local use, so the nodes lead nowhere.
MAJOR = 240
MINORS = {"fuse": 1, "shared/card": 2, "mem": 3, "sda": 4, "gpu0": 5, "shared/deep/card": 6, "../secret": 7}
LINKS = {"shared/link": "../mem", "shared/hop": "link", "shared/up": "..", "shared/out": "../../secret"}
FOR_THE_TRUSTED = """
[profiles.trusted]
namespaces = ["trusted"]
load_balancing = false
devices = ["/dev/sda"]
[device_pools.gpu]
namespaces = ["trusted"]
devices = ["/dev/gpu0"]
"""
SOME = '[devices]\nallow = ["/dev/fuse", "/dev/shared/*"]\n[rlimits.max]\nmemlock = 4096\n'
ALL = f"""
[cpu]
namespaces = ["trusted"]
allow = ["isolated", "reserved", "untouched", "plus-shared"]
[tuning]
namespaces = ["trusted"]
allow = {settings.allowed_by(settings.Permission.TUNING_ALLOW)}
cgroup_keys = ["*"]
[devices]
namespaces = ["trusted"]
allow = ["/dev/*"]
[rlimits]
namespaces = ["trusted"]
max = {{ memlock = "unlimited" }}
"""
ORDINARY, ISOLATED = set(range(2, 14)), "14-15"


@pytest.fixture
def attempt(host, monkeypatch, caplog):
    """Runs a pod, and returns all that it got beyond its CPU request."""
    caplog.set_level(logging.ERROR)
    put(host.root, f"{CPU}/isolated", ISOLATED)
    kernel = Kernel(host, monkeypatch)
    for name, minor in MINORS.items():
        (host.root / "dev" / name).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(host.root / "dev" / name, stat.S_IFCHR, os.makedev(MAJOR, minor))
    for name, target in LINKS.items():
        (host.root / "dev" / name).symlink_to(target)

    def attempt(asked, namespace="default", qos="guaranteed", name="main"):
        kernel.writes.clear()
        container = cluster.describe(cluster.run_pod("pod", qos, asked, namespace), name, cpu=2)
        with contextlib.suppress(Refused):
            cluster.start(cluster.create(container))
        own = cgroup_of(container).rpartition("/")[0]
        # Any pinned container narrows the slices, loses its quota and has the agent keep files of its own.
        usual = (
            "burstable.slice/cpuset.cpus",
            "besteffort.slice/cpuset.cpus",
            f"{own}/cpu.max",
            ".scope/cpu.max",
        )
        got = {
            f"host {os.path.basename(path)}"
            for path, _ in kernel.writes
            if not path.endswith(usual) and not path.startswith(str(host.run))
        }
        if adjust := cluster.adjustments.get(container.id):
            got |= {f"device {device.major}:{device.minor}" for device in adjust.linux.devices}
            got |= {f"{limit.type} {'high' if limit.hard > 4096 else 'low'}" for limit in adjust.rlimits}
            got |= {f"cgroup {key}" for key in adjust.linux.resources.unified}
            got |= {
                "mount" for each in adjust.mounts if os.path.dirname(each.source) != f"{host.run}/containers"
            }
            given = cpus(container)
            got |= {f"CPUs {cpulist.render(cpulist.of(given - ORDINARY))}"} if given - ORDINARY else set()
            got |= set() if given else {"no cpuset"}
            got |= (
                {"no quota"} if quota(container) <= 0 and (len(given) > 2 or qos != "guaranteed") else set()
            )
        cluster.delete(container)
        return got

    with contextlib.closing(DirectRuntime(host)) as agent:
        cluster = CgroupCluster(agent, kernel)
        cluster.synchronize()
        attempt.configure = lambda text: host.configure(text + FOR_THE_TRUSTED)
        yield attempt


@pytest.mark.parametrize(
    ("config", "permitted"),
    [("", set()), (ALL, set()), (SOME, {f"device {MAJOR}:1", f"device {MAJOR}:2", "RLIMIT_MEMLOCK low"})],
    ids=["nothing allowed", "all allowed to another namespace", "a little allowed"],
)
def test_a_pod_gets_only_what_is_allowed(attempt, campaign, config, permitted):
    attempt.configure(config)
    chance, seen = campaign.chance, set()
    single = list(annotation_samples.every_ask(campaign.size(1, 99)))
    for asked in (
        *single,
        *(annotation_samples.any_ask(chance, 0.3) for _ in range(campaign.size(30, 5000))),
    ):
        got = attempt(asked, qos="guaranteed" if asked in single or chance.random() < 0.7 else "burstable")
        assert got <= permitted, asked
        seen |= got
        campaign.counts["pods"] += 1
    assert seen == permitted
    for name in "..", "../../x", "/", "a/../..":
        assert attempt({}, name=name) == set()


def test_the_same_requests_succeed_where_they_are_allowed(attempt):
    """So the campaign above asks for these things, and would see them."""
    attempt.configure(ALL)
    seen = set().union(*(attempt(asked, "trusted") for asked in annotation_samples.every_ask(1)))
    assert seen >= {
        *(f"device {MAJOR}:{MINORS[name]}" for name in ("mem", "sda", "gpu0")),
        *(
            "RLIMIT_MEMLOCK high",
            "cgroup memory.high",
            "CPUs 0-1",
            f"CPUs {ISOLATED}",
            "no cpuset",
            "no quota",
        ),
        *("host cpuset.cpus.partition", "host smp_affinity_list", "host scaling_governor"),
    }


def open_to_nobody(paths):
    """Those that an unprivileged user can connect to, or else write."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            for path in paths:
                with socket.socket(socket.AF_UNIX) as door:
                    if door.connect_ex(str(path)) == 0 or os.access(path, os.W_OK):
                        os.write(writing, f"{path}\n".encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as found:
        os.waitpid(child, 0)
        return found.read().splitlines()


@pytest.mark.parametrize("made_by", ["bayplan", "an operator"])
def test_a_local_user_can_use_no_socket_and_write_no_file(host, campaign, made_by):
    host.folder.chmod(0o755)
    for folder in (host.run, host.state) if made_by == "an operator" else ():
        folder.mkdir()
        folder.chmod(0o755)
    with FakeRuntime(host.nri, timeout=PATIENCE) as runtime:
        host.nri.chmod(0o666)  # the test's own, to show that an open socket would be noticed
        command = [sys.executable, "-m", "agent", "serve", "--config", host.config]
        with subprocess.Popen(command, umask=0) as serve:
            try:
                cluster = Cluster(runtime)
                cluster.synchronize()
                cluster.run("db", 2)
                made = [host.run, host.state, *host.run.rglob("*"), *host.state.rglob("*")]
                campaign.counts.update("sockets" if path.is_socket() else "files" for path in made)
                assert campaign.counts["sockets"] >= 2
                assert open_to_nobody([*made, host.nri]) == [str(host.nri)]
            finally:
                serve.terminate()
