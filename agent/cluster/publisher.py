"""Brings the cluster up to date with the agent. Any run makes up for failed ones."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import anyio
from xxhash import xxh64_hexdigest

from agent.cluster import (
    client,
    events,
    extended_resources,
    health,
    heartbeat,
    kube,
    local_files,
    node_object,
    pods,
    rest,
    topology,
)
from agent.cluster.health import Health
from agent.cluster.kube import ApiError
from agent.cluster.objects import Objects
from agent.cluster.pods import ApiPod
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster.v1 import Inventory, Resource
from agent.hooks import bypass
from agent.host import kubelet, kubelet_watch
from agent.policy.config import Config, Paths

PAUSE_SECONDS = 2.0  # between two rounds
_KUBELET_WAIT_SECONDS = 30  # how long after a change the kubelet's report of it is waited for
_MAX_RUN_SECONDS = 120  # then systemd starts the next run, which reads the configuration again
_FORBIDDEN_SECONDS = 300  # between attempts to write extended resources that the cluster does not permit
_MOST_EVENTS = 50  # in one round, so that the condition and the counts never wait for long
# For want of the role, or because its namespace is ending or has gone. Trying again at once would not help.
_EVENT_REJECTED = HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY


class _AgentState(NamedTuple):
    health: Health
    observing: bool
    inventory: Inventory | None = None
    synchronized: bool = False  # the inventory describes the containers that exist now

    @property
    def gives_devices(self) -> bool:
        """Whether a new container would get those that it requests."""
        return self.synchronized and not self.observing and self.health.reason != health.RELAY_DOWN


class Publisher:
    def __init__(self, config: Config, objects: Objects, say: Callable[[str], None]) -> None:
        self._config, self._objects, self._say = config, objects, say
        self._failures: list[str] = []
        self._memo = local_files.Memo()
        self._kubelet_is_behind = False  # in the last round, it had yet to report a pod's start or end
        self._condition: Mapping[str, str] = {}  # as the last round has left it
        self._next_round = math.inf  # when the last round needs another, even if nothing changes

    def run(self, main_file: str = "") -> None:
        """One round, and more while changes keep coming or the kubelet is behind.

        With the configuration's main file, it leaves a record for the next heartbeats.
        """
        began = wait_until = time.monotonic()
        due = os.path.join(self._config.paths.run_dir, heartbeat.DUE)
        while True:
            if _remove_if_present(due):
                wait_until = time.monotonic() + _KUBELET_WAIT_SECONDS
            waiting = self._round(main_file) and time.monotonic() < wait_until
            if not (waiting or os.path.exists(due)) or time.monotonic() > began + _MAX_RUN_SECONDS:
                break
            time.sleep(PAUSE_SECONDS)
        self._raise_failures()

    def withdraw(self) -> None:
        rest.forget(self._config)
        node = self._objects.node()
        with self._step():
            self._objects.set_taint(node, False)
        with self._step():
            self._objects.drop_condition()
        with self._step():
            self._objects.drop_topology()
        with self._step():
            node_object.drop(self._objects.api, node)
        with self._step():
            self._objects.set_resources(node, {})
            local_files.remove_all(self._config.paths)
        self._raise_failures()

    def _round(self, main_file: str) -> bool:
        """Returns whether another round is needed soon."""
        cluster, objects = self._config.cluster, self._objects
        rest.forget(self._config)
        record = rest.Record(self._config, main_file, objects.api) if main_file else None
        # Only a call shows whether a plugin is healthy.
        self._failures, self._next_round = [], 0 if self._config.plugins else math.inf
        node, listed = objects.node(), None
        self._memo = local_files.load_memo(self._config.paths, node["metadata"]["uid"])
        if cluster.topology or cluster.evict_after_seconds:
            with self._step():
                listed = self._list_pods()
        state = self._set_health(node)
        inventory = state.inventory
        with self._step():
            listed = self._set_resources(node, state, listed)
        with self._step():
            node_object.update(objects.api, node, node_object.status_of(inventory, state.health))
        if state.observing or not cluster.topology:
            with self._step():
                objects.drop_topology()
        self._kubelet_is_behind = more_events = False
        if inventory and state.synchronized and not state.observing and listed is not None:
            self._follow_pods(node, state.health, inventory, listed)
        if cluster.events:
            with self._step():
                more_events = self._write_events(state)
        with self._step():
            local_files.save_memo(self._config.paths, self._memo)
        if record and state.health.ready and not (self._failures or more_events):
            record.save(node, self._condition, self._next_round)
        return self._kubelet_is_behind or more_events

    def _need_round_by(self, when: float) -> None:
        self._next_round = min(self._next_round, when)

    def _list_pods(self) -> list[ApiPod]:
        listed = self._objects.pods()
        with self._step():
            local_files.save_requests(self._config.paths, listed)
        return listed

    def _set_health(self, node: Any) -> _AgentState:
        old = health.current_condition(node)
        state = self._ask_agent()
        if not state.health.ready and old.get("status") == "True":
            time.sleep(PAUSE_SECONDS)  # a restart of the relay or the runtime is no reason to taint the node
            state = self._ask_agent()
        with self._step():
            wanted = self._config.cluster.taint and not state.health.ready and not state.observing
            self._objects.set_taint(node, wanted)
        with self._step():
            condition = health.condition(state.health, old, time.time())
            self._condition = condition or old
            if condition:
                self._objects.set_condition(condition)
                if old.get("reason") != state.health.reason:
                    self._say(f"{health.CONDITION} is {state.health.ready}: {state.health.message}")
        return state

    def _set_resources(
        self, node: Any, state: _AgentState, listed: list[ApiPod] | None
    ) -> list[ApiPod] | None:
        """Lists the pods if nothing else has, but only after a change. Returns them."""
        inventory, paths = state.inventory, self._config.paths
        was_forbidden = 0 <= time.time() - self._memo.resources_forbidden < _FORBIDDEN_SECONDS
        if was_forbidden and not any(extended_resources.advertised(node).values()):
            self._need_round_by(self._memo.resources_forbidden + _FORBIDDEN_SECONDS)
            return listed
        offered: Sequence[Resource] = ()
        if inventory and state.gives_devices and self._config.cluster.resources:
            if listed is None:
                if not self._kubelet_is_behind and self._memo.counted_for == _digest(node, inventory):
                    return None
                listed = self._list_pods()
            offered = inventory.resources if extended_resources.kubelet_can_tell(node) else ()
        usable = extended_resources.usable(offered, listed or ())
        counts = extended_resources.covering(usable, listed or ())
        try:
            if counts:
                local_files.guard_resources(paths)
        except SetupError as error:  # then a restart of the kubelet would end the pods that request them
            self._failures.append(f"the Node shows no extended resources: {error}")
            counts = {}
        try:
            node = self._objects.set_resources(node, counts)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:  # as under the policy of release 0.1.0
                raise
            self._say(f"the Node does not show the extended resources: {error}")
            self._memo = self._memo._replace(resources_forbidden=time.time())
            self._need_round_by(time.time() + _FORBIDDEN_SECONDS)
            return listed
        if not counts:
            local_files.remove_guard(paths)
        # Where the pods hold a count up, it has to fall when they go, and the agent may never hear of them.
        self._memo = self._memo._replace(
            counted_for=_digest(node, inventory)
            if inventory and state.gives_devices and counts == usable
            else ""
        )
        return listed

    def _follow_pods(self, node: Any, state: Health, inventory: Inventory, listed: list[ApiPod]) -> None:
        cluster = self._config.cluster
        if cluster.topology:
            with self._step():
                self._objects.set_topology(node, topology.content(inventory, listed, cluster.informer_mode))
        if cluster.evict_after_seconds and state.ready:
            for pod, why in pods.to_evict(listed, inventory, cluster.evict_after_seconds, time.time()):
                with self._step():
                    self._evict(pod, why)
        if cluster.topology or inventory.resources:
            self._kubelet_is_behind = pods.kubelet_is_behind(listed, inventory)

    def _write_events(self, state: _AgentState) -> bool:
        """Returns whether some are left for the next round."""
        now, sent = time.time(), dict(self._memo.events)
        if state.inventory:
            current = events.of_inventory(state.inventory)
            sent = events.aged(sent, current, now)
        else:
            current = [events.of_health(state.health)]
        self._memo = self._memo._replace(events=sent)  # so that it has those that come before a failure
        due = [(it, new) for it in current if (new := events.next_write(it, sent.get(it.digest), now))]
        for event, new in due[:_MOST_EVENTS]:
            try:
                self._objects.write_event(event, new, is_repeat=event.digest in sent)
            except ApiError as error:
                if error.status not in _EVENT_REJECTED:
                    raise
                self._say(f"the Event {event.reason} is left out: {error}")
            sent[event.digest] = new
        for event in current:
            if event.is_problem and event.digest in sent:
                self._need_round_by(sent[event.digest].written + events.RENEW_SECONDS)
        return len(due) > _MOST_EVENTS

    def _ask_agent(self) -> _AgentState:
        paths, observing = self._config.paths, self._config.agent.mode == "observe"
        if bypass.is_on(paths.run_dir, paths.state_dir):  # then the agent is not even started
            return _AgentState(health.BYPASSED, observing)
        try:
            inventory = anyio.run(partial(client.inventory, paths.run_dir, for_publisher=True))
        except SetupError as error:
            return _AgentState(Health(False, "AgentDown", str(error)), observing)
        uses_nri = installed_doors.NRI in installed_doors.choose(None)
        # The OCI door has nothing to synchronize with until the boot's first container.
        synchronized = inventory.synchronized or not uses_nri
        return _AgentState(health.assess(inventory, uses_nri), inventory.observing, inventory, synchronized)

    def _evict(self, pod: ApiPod, why: str) -> None:
        self._need_round_by(0)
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


def _digest(node: Any, inventory: Inventory) -> str:
    of_node = extended_resources.advertised(node), extended_resources.kubelet_can_tell(node)
    return xxh64_hexdigest(ascii((of_node, inventory.resources, inventory.started_pods)).encode())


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
