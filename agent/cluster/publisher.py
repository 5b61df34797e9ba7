"""Brings the cluster up to date with the agent. It keeps no state, so any run makes up for failed ones."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import anyio

from agent.cluster import client, health, kube, node_object, pods, topology, trigger
from agent.cluster.health import Health
from agent.cluster.kube import ApiError
from agent.cluster.objects import Objects
from agent.cluster.pods import ApiPod
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.hooks import bypass
from agent.host import kubelet, kubelet_watch
from agent.policy.config import Config, Paths

PAUSE_SECONDS = 2.0  # between two rounds
_KUBELET_WAIT_SECONDS = 30  # how long after a change the kubelet's report of it is waited for
_MAX_RUN_SECONDS = 120  # then systemd starts the next run, which reads the configuration again


class _AgentState(NamedTuple):
    health: Health
    inventory: Inventory | None = None
    synchronized: bool = False  # the inventory describes the containers that exist now


class Publisher:
    def __init__(self, config: Config, objects: Objects, say: Callable[[str], None]) -> None:
        self._config, self._objects, self._say = config, objects, say
        self._failures: list[str] = []

    def run(self) -> None:
        """One round, and more while changes keep coming or the kubelet is behind."""
        began = wait_until = time.monotonic()
        due = trigger.due_file(self._config.paths)
        while True:
            if _remove_if_present(due):
                wait_until = time.monotonic() + _KUBELET_WAIT_SECONDS
            waiting = self._round() and time.monotonic() < wait_until
            if not (waiting or os.path.exists(due)) or time.monotonic() > began + _MAX_RUN_SECONDS:
                break
            time.sleep(PAUSE_SECONDS)
        self._raise_failures()

    def withdraw(self) -> None:
        node = self._objects.node()
        with self._step():
            self._objects.set_taint(node, False)
        with self._step():
            self._objects.drop_condition()
        with self._step():
            self._objects.drop_topology()
        with self._step():
            node_object.drop(self._objects.api, node)
        self._raise_failures()

    def _round(self) -> bool:
        """Returns whether the kubelet has yet to report a pod's start or end."""
        cluster, objects = self._config.cluster, self._objects
        self._failures = []
        node, listed = objects.node(), None
        if cluster.topology or cluster.evict_after_seconds:
            with self._step():
                listed = objects.pods()
        old = health.current_condition(node)
        state = self._ask_agent()
        if not state.health.ready and old.get("status") == "True":
            time.sleep(PAUSE_SECONDS)  # a restart of the relay or the runtime is no reason to taint the node
            state = self._ask_agent()
        inventory = state.inventory
        mode = self._config.agent.mode
        observing = inventory.observing if inventory else mode == "observe"

        with self._step():
            objects.set_taint(node, cluster.taint and not state.health.ready and not observing)
        with self._step():
            if condition := health.condition(state.health, old, time.time()):
                objects.set_condition(condition)
                if old.get("reason") != state.health.reason:
                    self._say(f"{health.CONDITION} is {state.health.ready}: {state.health.message}")
        with self._step():
            node_object.update(objects.api, node, node_object.status_of(inventory, state.health))
        if observing or not cluster.topology:
            with self._step():
                objects.drop_topology()
        if observing or not (inventory and state.synchronized) or listed is None:
            return False
        if cluster.topology:
            with self._step():
                objects.set_topology(node, topology.content(inventory, listed, cluster.informer_mode))
        if cluster.evict_after_seconds and state.health.ready:
            for pod, why in pods.to_evict(listed, inventory, cluster.evict_after_seconds, time.time()):
                with self._step():
                    self._evict(pod, why)
        return cluster.topology and pods.kubelet_is_behind(listed, inventory)

    def _ask_agent(self) -> _AgentState:
        paths = self._config.paths
        if bypass.is_on(paths.run_dir, paths.state_dir):  # then the agent is not even started
            return _AgentState(health.BYPASSED)
        try:
            inventory = anyio.run(partial(client.inventory, paths.run_dir, with_problems=True))
        except SetupError as error:
            return _AgentState(Health(False, "AgentDown", str(error)))
        uses_nri = installed_doors.NRI in installed_doors.choose(None)
        # The OCI door has nothing to synchronize with until the boot's first container.
        synchronized = inventory.synchronized or not uses_nri
        return _AgentState(health.assess(inventory, uses_nri), inventory, synchronized)

    def _evict(self, pod: ApiPod, why: str) -> None:
        try:
            if self._objects.evict(pod):
                self._say(f"evicted {pod.namespace}/{pod.name}, which was refused: {why!r}")
        except ApiError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:  # which the disruption budget causes
                raise
            self._say(f"{pod.namespace}/{pod.name} is not evicted yet: {error}")

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        """Records a failure for the end of the run, so that the other steps still happen."""
        try:
            yield
        except SetupError as error:
            self._failures.append(str(error))

    def _raise_failures(self) -> None:
        if self._failures:
            raise SetupError(". ".join(dict.fromkeys(self._failures)))


def _remove_if_present(path: str) -> bool:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise SetupError(f"cannot remove {path}: {error.strerror}; run this as root") from None
    return True


@contextlib.contextmanager
def connected(config: Config, kubeconfig: str, say: Callable[[str], None]) -> Iterator[Publisher]:
    with contextlib.closing(kube.Api(kubeconfig)) as api:
        name = node_name(config, api)
        yield Publisher(config, Objects(api, name), say)


def node_name(config: Config, api: kube.Api) -> str:
    return config.cluster.node_name or api.node_name or _kubelets_node_name(config.paths)


def _kubelets_node_name(paths: Paths) -> str:
    """Its certificate comes first, since a cloud provider or k3s can choose a name that no flag shows."""
    found = kubelet_watch.find(paths)
    kubeconfig = found.flags.get("kubeconfig")
    certified = kube.certified_node(kubelet.below(paths.host_root, kubeconfig)) if kubeconfig else ""
    return certified or found.node_name or socket.gethostname().strip().lower()
