"""What the wrapper and the hook do when the agent gives no answer. They follow the fallback rule."""

import contextlib
import glob
from typing import Any

from agent import adjustment, files
from agent.adjustment import Adjustment
from agent.cgroups.tree import CPUS, Tree
from agent.errors import Refusal
from agent.hooks import bypass, fallback_io, fallback_rule, protocol, resource_requests, sandboxes
from agent.hooks.fallback_rule import Facts, PodFacts, Rules
from agent.hooks.oci import bundles, client, spec_json, translate
from agent.hooks.oci.spec_json import Table
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container


class Offline:
    """Has one method for each step that needs an answer, and answers in the agent's form."""

    def __init__(self, run_dir: str, state_dir: str, identifier: str, why: str) -> None:
        self._run_dir, self._id, self._why = run_dir, identifier, why
        # Bypass may have been turned on during the wait for the agent.
        directories = [] if bypass.is_on(run_dir, state_dir) else [run_dir, state_dir]
        self._rules = fallback_io.read_rules(directories, log=lambda _: None)

    def create(self, bundle: str, content: bytes) -> dict[str, Any]:
        spec = spec_json.load(content, f"{bundle}/config.json")
        found = self._container(spec)
        if not found or (found.cpus and not found.pod.standalone):  # a sandbox, or NRI has placed it
            return {}
        answer: dict[str, Any] = {"follow": True, "missed": self._why}
        if not self._rules:
            return answer
        cpus, limits = self._admit(found), self._rules.rlimits
        with spec_json.well_formed("its config.json"):
            translate.mark(self._id, spec)
            adjustment.to_spec(Adjustment(cpus, rlimits=limits), spec)
        return answer | {"spec": spec_json.dump(spec), "rlimits": limits}

    def created(self, bundle: str, content: bytes) -> None:
        if found := self._container(spec_json.load(content, f"{bundle}/config.json")):
            self._decide(protocol.START, found)
            client.record_missed(self._run_dir, f"{self._id} {bundle}")

    def update(self, content: bytes) -> dict[str, Any]:
        resources = spec_json.load(content, "the update's resources")
        if not self._rules:
            return {}
        found = translate.container(self._id, {})
        for bundle in bundles.known_to_runtimes(self._rules.host_root, glob.escape(self._id)).values():
            with contextlib.suppress(Refusal):
                found = translate.container(self._id, spec_json.read(f"{bundle}/config.json"))
        wanted = translate.wanted(resources, found)
        if wanted.named_cpus not in (0, found.named_cpus):
            raise self._refusal("new --cpuset-cpus have to be put on record")
        cpus = self._decide(protocol.UPDATE, found, wanted)
        adjustment.resources_to_spec(Adjustment(self._unless_named(wanted, cpus)), resources)
        return {"resources": spec_json.dump(resources)}

    def hook(self, content: bytes) -> dict[str, Any]:
        state = translate.state(content)
        self._id, spec = state.id, spec_json.read(f"{state.bundle}/config.json")
        found = self._container(spec)
        # The wrapper or NRI has been here first.
        if not found or (found.cpus and not found.named_cpus):
            return {}
        limits: dict[str, tuple[int, int]] = {}
        if self._rules:
            cpus, limits = self._admit(found), self._rules.rlimits
            tree = Tree(self._rules.host_root)
            for layer in tree.layers(found.cgroup) if cpus else ():
                with contextlib.suppress(OSError):  # as with no fallback file
                    files.set_attribute(tree.file(layer, CPUS), cpulist.render(cpus))
        client.record_missed(self._run_dir, f"{state.id} {state.bundle}")
        return {"pid": state.pid, "rlimits": limits}

    def _container(self, spec: Table) -> Container | None:
        found = translate.container(self._id, spec)
        return None if translate.is_sandbox(spec, found) else found

    def _admit(self, found: Container) -> Mask:
        return self._unless_named(found, self._decide(protocol.CREATE, found))

    def _unless_named(self, found: Container, shared: Mask) -> Mask:
        """A user's own --cpuset-cpus stay as they are, if they are all in the shared pool."""
        outside_pool = found.named_cpus & ~shared
        if shared and outside_pool:
            raise self._refusal("its --cpuset-cpus reach beyond the shared pool")
        return 0 if found.named_cpus else shared

    def _refusal(self, what: str) -> Refusal:
        remedy = "`journalctl -u 'bayplan*'` shows what is wrong"
        return Refusal(f"{what}, but the node's agent is not answering ({self._why}); {remedy}")

    def _decide(self, event: int, found: Container, wanted: Container | None = None) -> Mask:
        """The CPUs to give it, if any. Raises Refusal."""
        if not self._rules:
            return 0
        verdict = fallback_rule.decide(self._rules, _facts(event, found, wanted, self._rules))
        if verdict.refusal:
            raise Refusal(f"{fallback_io.refuse(found.name, verdict)} ({self._why})")
        return cpulist.parse(verdict.cpus)


def _facts(event: int, found: Container, wanted: Container | None, rules: Rules) -> Facts:
    pod = PodFacts(
        uid=found.pod.uid,
        namespace=found.pod.namespace,
        cgroup=found.pod.cgroup,
        annotations=found.pod.annotations,
        labels={},
        runtime_handler="",
        partial=True,
        virtual=not found.pod.standalone and sandboxes.is_virtual(rules.host_root, found.pod.sandbox, pid=0),
    )
    return Facts(
        event,
        pod,
        container_id=found.id,
        name=found.name,
        shares=_shares(found),
        new_shares=_shares(wanted) if wanted else 0,
        sets_cpuset=bool(wanted and wanted.cpus),
        has_quota=found.throttled,
        resources=resource_requests.of_container(rules.request_files, found.pod.uid, found.name),
    )


def _shares(container: Container) -> int:
    return container.size.millicpus * fallback_rule.SHARES_PER_CPU // 1000
