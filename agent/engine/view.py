"""What the rest of the agent may ask the engine. Nothing here changes a decision or the host.

All that only finds problems is imported late, since no reply needs it.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from agent.cgroups.tree import Tree
from agent.engine import pending_updates, placement_file
from agent.engine.placement_file import PlacementInfo
from agent.engine.steps import Steps
from agent.environment import Mode
from agent.hooks import bypass
from agent.placement import device_selection
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.plugins.manager import PluginManager
from agent.policy import resources
from agent.policy.config import Config, Paths
from agent.problem import Problem
from agent.state.clock import Clock
from agent.topology.cpulist import Mask

if TYPE_CHECKING:
    from agent.engine.resource_counts import Count


class View:
    def __init__(self, steps: Steps, plugins: PluginManager) -> None:
        self._steps, self._environment, self._plugins = steps, steps.environment, plugins
        self.ledger: Ledger = steps.ledger  # it refuses any change from outside a transaction
        self.paths: Paths = steps.environment.paths
        self.tree: Tree = steps.environment.tree
        self.clock: Clock = steps.environment.clock  # of the times in the ledger
        self.first_version = self.version

    def refresh(self) -> None:
        """Reads the configuration and the machine again, as each event does."""
        self._environment.refresh()

    @property
    def config(self) -> Config:
        return self._environment.config

    @property
    def configuration_texts(self) -> Mapping[str, str]:
        """Of the files in force, by path."""
        return self._environment.source.texts

    @property
    def pools(self) -> Pools:
        return self._environment.pools

    @property
    def plan(self) -> Plan:
        """The same object, until a group, the machine or the configuration changes."""
        return self._steps.plan

    @property
    def version(self) -> object:
        """Differs after any commit, and after any change of the machine or the configuration."""
        return self._steps.store.checkpoint.commits, self.pools, self.config

    @property
    def mode(self) -> Mode:
        """For as long as this agent runs."""
        return self._environment.mode

    @property
    def observing(self) -> bool:
        return self.mode is Mode.OBSERVE

    @property
    def has_pending_updates(self) -> bool:
        return not self.observing and self._steps.updates.any_pending(self.plan)

    @property
    def has_updates_for_runtime(self) -> bool:
        """Other pending updates are only written to cgroups."""
        return not self.observing and self._steps.updates.any_for_runtime(self.plan)

    def listed_cpus(self, grant: Grant) -> Mask:
        """What the container's own cgroup should list. Empty if bayplan leaves that alone."""
        return pending_updates.listed_cpus(self.plan, grant)

    def placement_info(self, grant: Grant) -> PlacementInfo:
        """What the container's placement file should say."""
        return placement_file.compose(self.plan, self.ledger, grant)

    def about_managed_interrupts(self, grant: Grant) -> str:
        """A sentence, if the kernel keeps any on CPUs that were to be free of interrupts."""
        from agent.engine import tuning_problems

        return tuning_problems.about_managed_interrupts(self._steps, grant)

    def problems(self) -> list[Problem]:
        """The one list. Of the drifted cpusets, it has those that `drifted_cpusets` has found."""
        from agent.engine import problem_list

        found = [each.with_remedy() for each in problem_list.problems(self._steps, self._plugins)]
        if self.observing:
            found = list(problem_list.as_observed(found))
        return self._steps.problem_file.dated(found)

    def drifted_cpusets(self, container_ids: Collection[str] | None = None) -> list[Problem]:
        """Apart from `problems`, since it reads the cgroups of these containers, by default of all."""
        from agent.engine import problem_list

        among = self.ledger.grants.rows if container_ids is None else container_ids
        return problem_list.look_for_drift(self._steps, among)

    @property
    def problem_changes(self) -> int:
        """How often the list, when it was made, had gained or lost an entry."""
        return self._steps.problem_file.listings

    @property
    def problem_causes(self) -> object:
        """Differs when the list is worth making again. It costs the same however many containers run."""
        from agent.engine import service_problems

        steps, paths = self._steps, self.paths
        return (
            self.version,
            self.problem_changes,
            steps.problem_file.findings,
            self._environment.source.problem,
            bool(steps.applier.failures),
            bypass.is_on(paths.run_dir, paths.state_dir),
            list(service_problems.of_the_relay(paths)),
        )

    def resource_counts(self) -> list["Count"]:
        """By each plugin's last check."""
        from agent.engine import resource_counts

        return resource_counts.counts(self._environment, self.ledger, self._plugins)

    def request_files(self) -> list[str]:
        """Where requests for extended resources are. Empty if no container can be waiting for one."""
        claimed = any(claim.devices for claim in self.ledger.claims.rows.values())
        is_in_use = resources.are_offered(self.config) or claimed or device_selection.held(self.ledger)
        return self._environment.request_files() if is_in_use else []

    def unhealthy_plugins(self) -> list[Problem]:
        """Of the required ones."""
        from agent.plugins import health

        return health.unhealthy(self._plugins)
