"""A made-up node with the real agent on it, and what the agent's process does between events."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.topology import cpulist
from tests.fakes.host import Died, DirectRuntime, Host
from tests.harm.kernel import CpusetKernel
from tests.harm.kernel_files import parse, render
from tests.harm.kubelet import PAGES_PER_NODE, Kubelet
from tests.harm.manifests import ContainerSpec, Manifest
from tests.harm.observation import WITNESS, Entry
from tests.harm.relay import AWAY, Failed, Relay
from tests.harm.runtime import Runtime

# The first two do not send UpdatePodSandbox.
RUNTIMES = ("containerd", "2.1.0"), ("cri-o", "1.32.0"), ("containerd", "2.3.0"), ("cri-o", "1.35.0")


class Kind(NamedTuple):
    runtime: tuple[str, str] = RUNTIMES[0]
    cgroup_version: int = 2
    shared_by: str = "slices"
    has_newer_kubelet: bool = False
    has_pools: bool = False  # its pods may join named pools, and have a locality
    locality: str = "machine"  # the default for its pods


class Pool(NamedTuple):
    cpus: frozenset[int] = frozenset()
    min: int = 0
    max: int = 0

    @property
    def text(self):
        if self.cpus:
            return f'cpus = "{render(self.cpus)}"'
        return f"min = {self.min}" + (f"\nmax = {self.max}" if self.max else "")


class Configuration(NamedTuple):
    reserved: frozenset[int] = frozenset({0, 1})
    min_shared: int = 1
    shared_by: str = "slices"
    pin: str = "guaranteed"
    pools: Mapping[str, Pool] = {}
    locality: str = "machine"

    @property
    def text(self):
        tables = [f"[cpu_pools.{name}]\n{pool.text}" for name, pool in self.pools.items()]
        if self.locality != "machine":
            tables.append(f'[profiles.default]\nlocality = "{self.locality}"\nmatch = {{}}')
        return "\n".join([self._cpu_table, *tables])

    @property
    def _cpu_table(self):
        return (
            f'[cpu]\nreserved = "{render(self.reserved)}"\nmin_shared = {self.min_shared}\n'
            f'shared_by = "{self.shared_by}"\npin = "{self.pin}"\nallow = ["reserved"]'
        )


class Agent(DirectRuntime):
    def restart(self):
        """As `EventServer` begins."""
        self.restart_agent()
        if self.engine.view.ledger.node_state.synchronized:
            self.engine.maintenance.check_host()

    def call_and_die(self, kind, message):
        """As `call`. Right after an early reply, the next agent takes over."""
        try:
            return self.call(kind, message, die_after_early_reply=True)
        except Died as death:
            self.restart()
            return death.reply


class Node:
    def __init__(self, folder, monkeypatch, kind):
        self.kind, runtime = kind, kind.runtime
        self.host = Host(folder, huge_pages={2 << 20: PAGES_PER_NODE}, caches=2 if kind.has_pools else 1)
        self.kernel = CpusetKernel(self.host, monkeypatch, kind.cgroup_version)
        self.configure(Configuration(shared_by=kind.shared_by, locality=kind.locality))
        self.agent = Agent(self.host, *runtime)
        self.relay = Relay(self.agent)
        self.runtime = Runtime(
            self.relay, self.kernel, is_crio=runtime[0] == "cri-o", sends_update_pod=runtime in RUNTIMES[2:]
        )
        self.kubelet = Kubelet(self.runtime, self.kernel, math.inf if kind.has_newer_kubelet else -1)
        self.runtime.synchronize()
        settings = {} if kind.locality == "machine" else {"locality": "machine"}
        self.kubelet.sync(self.kubelet.add(Manifest(WITNESS, (ContainerSpec("app"),), settings=settings)))

    def configure(self, configuration):
        self.configuration = configuration
        self.host.configure(configuration.text)

    @contextlib.contextmanager
    def accident(self, name):
        with self.relay.accident(name):
            yield
        if name == AWAY:
            self.runtime.synchronize()

    def set_online(self, cpus):
        self.kernel.set_online(cpus)
        self.check_periodically()  # the udev rule runs it at once

    def lose_checkpoint(self):
        self.agent.lose_checkpoint()
        self.runtime.synchronize()

    def problems(self):
        return [Entry(str(each.reason), *each.names[1:]) for each in self.agent.engine.view.problems()]

    def pools(self):
        """The CPUs of each named pool, as `status` has them."""
        return {name: parse(cpulist.render(cpus)) for name, cpus in self.agent.engine.view.plan.named.items()}

    def check_periodically(self):
        self.agent.handlers.reconcile()
        self.relay.lost_replies.discard(protocol.STOP)

    @property
    def has_lost_reply(self):
        """The kubelet's retry makes up for a lost creation or update, and the periodic check for a stop."""
        if not any(pod.has_failed for pod in self.kubelet.pods.values()):
            self.relay.lost_replies &= {protocol.STOP}
        return bool(self.relay.lost_replies)

    def settle(self):
        """What daemon/background.py does within seconds, with no event to prompt it."""
        engine = self.agent.engine
        for _ in range(8):
            for change in engine.maintenance.systemd_changes():
                change.note_sent()
            if engine.view.ledger.grants.placed:
                engine.operations.check_memory()
            self.agent.handlers.refresh_fallback_file()
            if engine.view.has_pending_updates:
                self._send_updates()
            elif engine.maintenance.take_recheck_request() and engine.maintenance.has_anything_to_recheck:
                engine.operations.follow_pod_resizes()
                engine.maintenance.check_host()
            else:
                return
        raise AssertionError("the agent does not come to rest")

    def _send_updates(self):
        with contextlib.suppress(Failed):
            self.runtime.update(self.kubelet.pods[WITNESS].running["app"].id, nri.Resources())
