"""A node and the oracle together. A failure gets a note with all steps so far."""

import contextlib
import tempfile

import pytest

from tests.harm.kernel_files import ALL_CPUS
from tests.harm.node import Node
from tests.harm.observation import WITNESS, Observation, Step
from tests.harm.oracle import Oracle


class Run:
    def __init__(self, node):
        self.node, self.steps = node, []
        self.seen = self._observe()
        self._oracle = Oracle(self.seen)

    def check(self, step):
        """For a step that has just been taken."""
        self.steps.append(step)
        self.node.settle()
        self.seen = self._observe()
        self._oracle.check(step, self.seen)

    def finish(self):
        """Once its pods are gone and its CPUs are back, the node is as it began."""
        node = self.node
        for pod in [pod for pod in node.kubelet.pods.values() if pod.name != WITNESS]:
            node.kubelet.delete(pod)
            self.check(Step("delete_pod", pod.name))
        node.set_online(ALL_CPUS)
        self.check(Step("hotplug", detail="all CPUs online"))
        assert (self.seen.shared | self.seen.pooled, self.seen.entries) == (
            ALL_CPUS - node.configuration.reserved,
            [],
        )
        if node.configuration.pools:
            node.configure(node.configuration._replace(pools={}))
            node.check_periodically()
            self.check(Step("configure_pool", detail="no pools"))
            assert (self.seen.shared, self.seen.entries) == (ALL_CPUS - node.configuration.reserved, [])

    def _observe(self):
        node, pods = self.node, self.node.kubelet.pods
        sizes = {name: node.runtime.machine_size(name) for name in pods}
        return Observation(
            pods,
            node.kernel.files,
            node.configuration,
            node.problems(),
            node.pools(),
            sizes,
            node.has_lost_reply,
        )


@contextlib.contextmanager
def running(kind, title="An example"):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, pytest.MonkeyPatch.context() as monkeypatch:
        run = Run(Node(folder, monkeypatch, kind))
        try:
            yield run
        except Exception as error:
            lines = [
                f"{title} fails on {kind}. The steps:",
                *run.steps,
                "The containers:",
                *run.seen.workloads,
                f"The pools: { ({name: sorted(cpus) for name, cpus in run.seen.pools.items()}) }",
            ]
            error.add_note("\n".join(map(str, [*lines, "The problems:", *run.node.agent.problems()])))
            raise
        finally:
            run.node.agent.close()
