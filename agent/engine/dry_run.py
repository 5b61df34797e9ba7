"""Restarts every container in turn under some configuration, by the agent's own rules but only in memory."""

import copy
import time
from collections.abc import Mapping
from typing import NamedTuple

from agent import config_files
from agent.doctor.snapshot import Snapshot
from agent.engine import decide, preflight, sync
from agent.environment import Environment, Mode
from agent.errors import Refusal
from agent.placement import lifecycle
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import resolve
from agent.policy.config import Config
from agent.policy.request import Request
from agent.topology.cpulist import Mask
from agent.workload import Container


class Prediction(NamedTuple):
    container: Container
    grant: Grant | None  # what it has; None if it does not run
    cpuset: Mask  # where it belongs until it restarts
    request: Request | None  # at its restart; None if that is refused
    refusal: str


class Rehearsal(NamedTuple):
    pools: Pools
    shared: Mask  # before any restart
    fates: list[Prediction]


class Stage:
    """Raises SetupError if the machine cannot be read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._paths, self._runtime = snapshot.config.paths, snapshot.listing.runtime
        self._environment = environment = Environment(config_files.Fixed(snapshot.config), Mode.SIMULATE)
        self._ledger = ledger = copy.deepcopy(snapshot.ledger)
        self.machine = environment.pools.machine
        self.containers = [self._completed(each, ledger.grants.rows) for each in snapshot.listing.containers]
        # As the agent would on its first start.
        running = [each for each in self.containers if each.running]
        sync.prune(ledger, [each.pod for each in self.containers], running, time.time())
        ledger.note(runtime=self._runtime)
        sync.adopt(
            environment, ledger, [c for c in running if c.id not in ledger.grants.rows], set(), time.time()
        )
        ledger.accept()

    def request(self, container: Container, config: Config) -> Request:
        runtime = container.runtime or self._runtime
        return resolve.resolve(
            container, config, runtime, self._environment, locator=self._environment.locator
        )

    def play(self, config: Config) -> Rehearsal:
        config = config_files.complete(config, self._paths)
        pools, ledger, fates = Pools.configured(self.machine, config), copy.deepcopy(self._ledger), []
        for container in self.containers:
            grant = self._ledger.grants.rows.get(container.id) if container.running else None
            cpuset = self._ledger.plan(pools).cpuset(grant) if grant else 0
            try:
                request = decide.assume_huge_pages(ledger, container, self.request(container, config))
                if grant:  # one that has ended may be an init container, whose CPUs have gone to the next
                    new = lifecycle.create(pools, ledger, container, request, time.time())
                    self._environment.pools = pools
                    preflight.check(self._environment, ledger, new)
                    lifecycle.advance(ledger, new, STARTED)
                ledger.accept()
                fates.append(Prediction(container, grant, cpuset, request, ""))
            except Refusal as refusal:
                ledger.roll_back()
                fates.append(Prediction(container, grant, cpuset, None, str(refusal)))
        return Rehearsal(pools, pools.shared(self._ledger.grants.held), fates)

    def _completed(self, container: Container, grants: Mapping[str, Grant]) -> Container:
        container = self._environment.with_pod_huge_pages(container)
        size, grant = container.size, grants.get(container.id)
        if grant and grant.request.size.millicpus:  # CRI-O's spec does not follow a resize
            size = size._replace(millicpus=grant.request.size.millicpus)
        # The OCI door knows no runtime's version.
        return container._replace(size=size, runtime=container.runtime if grant and grant.oci else None)
