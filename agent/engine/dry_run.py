"""The dry run of `doctor`, `config check` and `install`: it restarts every container in turn, in memory.

It decides with `decide.creation`, as `Engine.create` does. It works on copies of the ledger, and has neither
a store nor a `HostWriter`, so it can change nothing. Resource plugins are not asked.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent import config_files
from agent.engine import decide, sync
from agent.environment import Environment, Mode
from agent.errors import Refusal
from agent.placement import cpu_requests, lifecycle
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import resolve, resources
from agent.policy.config import Config
from agent.policy.request import Request
from agent.policy.settings import SHARED
from agent.topology.cpulist import Mask
from agent.workload import Container, Runtime


class Prediction(NamedTuple):
    container: Container
    grant: Grant | None  # what it has; None if it does not run
    cpuset: Mask  # where it belongs until it restarts
    request: Request | None  # at its restart; None if that is refused
    refusal: str


class Outcome(NamedTuple):
    pools: Pools
    shared: Mask  # before any restart
    predictions: list[Prediction]
    named_pools: Mapping[str, Mask]  # before any restart
    requests_fit: bool  # those of the shared containers, before any restart


class DryRun:
    def __init__(
        self,
        config: Config,
        ledger: Ledger,
        containers: Iterable[Container],
        runtime: Runtime,
        doors: Sequence[str] = (),
    ) -> None:
        """Adopts the running containers that the ledger lacks, as the agent would on its first start.

        `runtime` is for the containers that name none, and `doors` replace the installed ones.
        Raises SetupError if the machine cannot be read.
        """
        self._paths, self._runtime, self._doors = config.paths, runtime, doors
        self._environment = self._environment_for(config)
        self._ledger = copy.deepcopy(ledger)
        self.machine = self._environment.pools.machine
        self.containers = [self._environment.with_pod_huge_pages(each) for each in containers]

        now = self._environment.now()
        running = [each for each in self.containers if each.running]
        sync.prune(self._ledger, [each.pod for each in self.containers], running, now)
        self._ledger.note(runtime=runtime)
        unknown = [each for each in running if each.id not in self._ledger.grants.rows]
        sync.adopt(self._environment, self._ledger, unknown, set(), now)
        self._ledger.accept()

    def request(self, container: Container, config: Config) -> Request:
        """Only what the configuration says about the container, with no placement. Raises Refusal."""
        host, runtime = self._environment, container.runtime or self._runtime
        container = host.with_resources(container, always=resources.are_offered(config))
        return resolve.resolve(container, config, runtime, host, locator=host.locator)

    def restart_all(self, config: Config) -> Outcome:
        """Each call starts from the containers as they run now."""
        environment, ledger = self._environment_for(config), copy.deepcopy(self._ledger)
        pools, predictions = environment.pools, []
        lifecycle.settle(pools, ledger)
        ledger.accept()
        plan, grants = ledger.plan(pools), dict(ledger.grants.rows)
        requests_fit = cpu_requests.fit(pools, ledger)
        for container in self.containers:
            grant = self._ledger.grants.rows.get(container.id) if container.running else None
            cpuset = plan.cpuset(grants[grant.id]) if grant else 0
            try:
                request = decide.request_of(environment, ledger, container)
                if grant:  # one that has ended may be an init container, whose CPUs have gone to the next
                    asked = decide.asked(environment, ledger, container)
                    new = decide.creation(environment, ledger, *asked, environment.now(), plugins=None)
                    lifecycle.advance(ledger, new, STARTED)
                ledger.accept()
                predictions.append(Prediction(container, grant, cpuset, request, ""))
            except Refusal as refusal:
                ledger.roll_back()
                predictions.append(Prediction(container, grant, cpuset, None, str(refusal)))
        return Outcome(pools, plan.cpusets[SHARED], predictions, plan.named, requests_fit)

    def _environment_for(self, config: Config) -> Environment:
        source = config_files.Fixed(config_files.complete(config, self._paths))
        return Environment(source, Mode.SIMULATE, self._doors)
