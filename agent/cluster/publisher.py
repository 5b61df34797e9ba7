"""Brings the cluster up to date with the agent. It keeps no state, so any run makes up for failed ones."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator

import anyio

from agent.cluster import client, health, kube, pods, topology, trigger
from agent.cluster.health import Health
from agent.cluster.kube import Declined
from agent.cluster.objects import Objects
from agent.cluster.pods import ApiPod
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.hooks import bypass
from agent.policy.config import Config

PAUSE = 2.0  # between two rounds
_FOLLOW = 30  # how long after a change the kubelet's report of it is waited for
_LONGEST = 120  # then systemd starts the next run, which reads the configuration again
_OVER_BUDGET = 429


class Publisher:
    def __init__(self, config: Config, objects: Objects, say: Callable[[str], None]) -> None:
        self._config, self._objects, self._say = config, objects, say
        self._failures: list[str] = []

    def run(self) -> None:
        """One round, and more while changes keep coming or the pods are in flux."""
        began = follow_until = time.monotonic()
        due = trigger.due_file(self._config.paths)
        while True:
            if _take(due):
                follow_until = time.monotonic() + _FOLLOW
            follow = self._round() and time.monotonic() < follow_until
            if not (follow or os.path.exists(due)) or time.monotonic() > began + _LONGEST:
                break
            time.sleep(PAUSE)
        self._report()

    def withdraw(self) -> None:
        node = self._objects.node()
        with self._apart():
            self._objects.set_taint(node, False)
        with self._apart():
            self._objects.drop_condition()
        with self._apart():
            self._objects.drop_topology()
        self._report()

    def _round(self) -> bool:
        """Returns whether the pods are in flux."""
        cluster, objects = self._config.cluster, self._objects
        self._failures = []
        node, listed = objects.node(), None
        if cluster.topology or cluster.evict_after_seconds:
            with self._apart():
                listed = objects.pods()
        old = health.stated(node)
        inventory, verdict, current = self._examine()
        if not verdict.ready and old.get("status") == "True":
            time.sleep(PAUSE)  # a restart of the relay or the runtime is no reason to taint the node
            inventory, verdict, current = self._examine()
        mode = self._config.agent.mode
        observing = inventory.observing if inventory else mode == "observe"

        with self._apart():
            objects.set_taint(node, cluster.taint and not verdict.ready and not observing)
        with self._apart():
            if condition := health.condition(verdict, old, time.time()):
                objects.set_condition(condition)
                if old.get("reason") != verdict.reason:
                    self._say(f"{health.CONDITION} is {verdict.ready}: {verdict.message}")
        if observing or not cluster.topology:
            with self._apart():
                objects.drop_topology()
        if observing or not (inventory and current) or listed is None:
            return False
        if cluster.topology:
            with self._apart():
                objects.set_topology(node, topology.content(inventory, listed, cluster.informer_mode))
        if cluster.evict_after_seconds and verdict.ready:
            for pod, why in pods.to_evict(listed, inventory, cluster.evict_after_seconds, time.time()):
                with self._apart():
                    self._evict(pod, why)
        return cluster.topology and pods.in_flux(listed, inventory)

    def _examine(self) -> tuple[Inventory | None, Health, bool]:
        """The last says whether the inventory describes the containers that there are."""
        paths = self._config.paths
        if bypass.is_on(paths.run_dir, paths.state_dir):  # then the agent is not even started
            return None, health.BYPASSED, False
        try:
            inventory = anyio.run(client.inventory, paths.run_dir)
        except SetupError as error:
            return None, Health(False, "AgentDown", str(error)), False
        uses_nri = installed_doors.NRI in installed_doors.choose(None)
        # The OCI door has nothing to synchronize with until the boot's first container.
        return inventory, health.judge(inventory, uses_nri), inventory.synchronized or not uses_nri

    def _evict(self, pod: ApiPod, why: str) -> None:
        try:
            if self._objects.evict(pod):
                self._say(f"evicted {pod.namespace}/{pod.name}, which was refused: {why!r}")
        except Declined as error:
            if error.status != _OVER_BUDGET:
                raise
            self._say(f"{pod.namespace}/{pod.name} is not evicted yet: {error}")

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """One step's failure keeps no other from being taken."""
        try:
            yield
        except SetupError as error:
            self._failures.append(str(error))

    def _report(self) -> None:
        if self._failures:
            raise SetupError(". ".join(dict.fromkeys(self._failures)))


def _take(mark: str) -> bool:
    try:
        os.unlink(mark)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise SetupError(f"cannot remove {mark}: {error.strerror}; run this as root") from None
    return True


@contextlib.contextmanager
def connected(config: Config, kubeconfig: str, say: Callable[[str], None]) -> Iterator[Publisher]:
    name = config.cluster.node_name or socket.gethostname().strip().lower()
    with contextlib.closing(kube.Api(kubeconfig)) as api:
        yield Publisher(config, Objects(api, name), say)
