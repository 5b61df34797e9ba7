"""Pods that come, go, restart and resize at random, and what must hold for them whatever happens.

It judges by what the runtime was told and what the kernel's files say, and not by the agent's ledger.
"""

import itertools
import math

from agent import files
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.topology import cpulist
from tests.fakes.cluster import cpus, quota
from tests.fakes.kernel import CgroupCluster, cgroup_of
from tests.fakes.machines import CPU
from tests.fakes.runtime import Refused

CONFIG = """
[rlimits.max]
memlock = "unlimited"
[profiles.quiet]
load_balancing = false
interrupts = false
governor = "performance"
"""
POOL = set(range(2, 16))
PINNABLE = len(POOL) - 1
LIMITED, QUIET = {"rlimits.bayplan": "memlock=4096"}, {"profile.bayplan": "quiet"}
# The class of service, whether it asks for whole CPUs, and the annotations.
KINDS = [
    ("guaranteed", True, {}),
    ("guaranteed", True, LIMITED),
    ("guaranteed", True, QUIET),
    ("guaranteed", False, {}),
    ("burstable", False, {}),
    ("burstable", False, LIMITED),
]
NO_AGENT = "agent is not answering"


def wants(container):
    """How many CPUs of its own."""
    return container.linux.resources.cpu.shares.value // 1024


class Churn(CgroupCluster):
    def __init__(self, node, campaign, config=""):
        super().__init__(node.runtime, node.kernel)
        self.node, self.chance, self.counts = node, campaign.chance, campaign.counts
        self.pinned = {}  # the CPUs, by container id
        self.without_settings = set()  # containers that lack their settings, and are reported for it
        self.may_refuse = False  # whether the fallback may have to answer
        self._names = (f"pod{number}" for number in itertools.count())
        self._pristine = self._host_files()
        node.host.configure(CONFIG + config)
        self.synchronize()

    def step(self):
        """One thing that a kubelet does."""
        self.counts["steps"] += 1
        roll, running = self.chance.random(), list(self.containers.values())
        if roll > len(running) / 9:
            self.add(*self.chance.choice(KINDS))
            return
        container, roll = self.chance.choice(running), self.chance.random()
        if roll < 0.25:
            self.stop(container)
            self._send(protocol.REMOVE, container)
            self._launch(self.pods[container.pod_id], wants(container) or 0.5)
        elif roll < 0.5 and container.id in self.pinned:
            self._resize(container, self.chance.randint(1, min(4, wants(container) + self.free_cpus())))
        else:
            self.delete(container)

    def add(self, qos, whole, annotations, namespace="default"):
        """Returns the container if it runs."""
        cpu = min(self.chance.randint(1, 3), self.free_cpus()) if whole else 0
        return self._launch(self.run_pod(next(self._names), qos, annotations, namespace), cpu or 0.5)

    def stop(self, container):
        self.pinned.pop(container.id, None)
        super().stop(container)

    def wait_for_agent(self):
        """Returns when the agent has had every event: it takes them in order, and this one is waited for."""
        while True:
            kills = sum(self.node.controls.kills)
            reply = self.runtime.send(protocol.STOP, nri.Pod(), nri.Container(id="nobody"))
            self._apply(nri.UpdatesReply.FromString(reply).updates)
            if kills == sum(self.node.controls.kills):
                return

    def check(self):
        """No pinned container has moved, no CPU is held twice, and all others have just the rest."""
        held = [cpu for own in self.pinned.values() for cpu in own]
        assert len(held) == len(set(held)), f"a CPU is held twice: {self.pinned}"
        for container in self.containers.values():
            expected = self.pinned.get(container.id) or POOL - set(held)
            assert self.kernel.runs_on(container) == expected, self.pods[container.pod_id]
            if container.id in self.pinned:
                self._check_pinned(container)

    def finish(self):
        """Nothing has leaked: the host is as it was found, and one container can have all that there is."""
        self.may_refuse = False
        for container in list(self.containers.values()):
            self.delete(container)
        self.wait_for_agent()
        assert self._host_files() == self._pristine
        assert self._launch(self.run_pod("all"), PINNABLE)

    def free_cpus(self):
        """The shared containers keep what they request, and at least one CPU."""
        running = self.containers.values()
        held = sum(wants(each) for each in running if each.id not in self.without_settings)
        requested = sum(wants(each) or 0.5 for each in running) - held
        return max(len(POOL) - held - max(math.ceil(requested), 1), 0)

    def _launch(self, pod, cpu):
        container = self.describe(pod, cpu=cpu if cpu <= self.free_cpus() else 0.5)
        try:
            self.start(self.create(container))
        except Refused as refusal:
            self._refused(refusal)
            self.delete(container)
            return None
        if self.runtime.plugins and pod.namespace != "kube-system":
            self.check_settings(container)
        self.counts["containers"] += 1
        return container

    def check_settings(self, container):
        assert self.has_rlimits(container)
        if wants(container):
            self.pinned[container.id] = cpus(container)
            self._check_pinned(container)

    def has_rlimits(self, container):
        limits = [(limit.type, limit.hard) for limit in self.adjustments[container.id].rlimits]
        asked = dict(self.pods[container.pod_id].annotations) == LIMITED
        return limits == ([("RLIMIT_MEMLOCK", 4096)] if asked else [])

    def _check_pinned(self, container):
        own, root = cpus(container), self.node.host.root
        assert len(own) == wants(container) and quota(container) <= 0
        assert own <= POOL and self.kernel.runs_on(container) == own
        assert self.kernel.read(cgroup_of(container).rpartition("/")[0], "cpu.max").startswith("max")
        if dict(self.pods[container.pod_id].annotations) == QUIET:
            assert self.kernel.read(cgroup_of(container), "cpuset.cpus.partition") == "isolated"
            assert not cpulist.parse(files.read(root / "proc/irq/24/smp_affinity_list")) & cpulist.of(own)
            governors = {files.read(root / f"{CPU}/cpu{cpu}/cpufreq/scaling_governor") for cpu in own}
            assert governors == {"performance"}

    def _resize(self, container, cpu):
        before = self.pinned[container.id]
        try:
            self.update(container, cpu=cpu)
        except Refused as refusal:
            self._refused(refusal)
            return
        self.counts["resizes"] += 1
        if self.runtime.plugins:
            self._write_cpuset(container)
            self.note_resize(container, before)

    def note_resize(self, container, before):
        after = self.pinned[container.id] = cpus(container)
        assert before <= after or after <= before, "a resize has moved it"

    def _refused(self, refusal):
        # Nothing here asks for more than is free, so any other refusal means a leak.
        assert self.may_refuse and NO_AGENT in str(refusal), refusal
        self.counts["refusals by the fallback"] += 1

    def _host_files(self):
        """An empty cpuset and a full one mean the same, and the kernel does not always take the first."""
        found = self.kernel.snapshot().items()
        return {
            path: "\n" if path.endswith("/cpuset.cpus") and text == "0-15\n" else text for path, text in found
        }
