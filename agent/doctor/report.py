"""Runs the checks of `bayplan doctor`, and collects their results."""

from typing import NamedTuple

from agent import config_files
from agent.doctor import admission, allocatable, checks, conflicts, facts, snapshot
from agent.doctor.findings import OK, PROBLEM, WARNING, Finding
from agent.engine import partition_trial
from agent.errors import counted
from agent.gen.rpc.bayplan import v1
from agent.listing import gpus_at_risk
from agent.placement.pools import Pools
from agent.policy import peer_warnings
from agent.problem import Reason
from agent.state.clock import Clock


class Refused(NamedTuple):
    namespace: str
    pod: str
    container: str
    message: str
    obstacle: str  # the refusal that remains with the TOML in place; empty if that admits it


class Ignored(NamedTuple):
    namespace: str
    pod: str
    container: str
    message: str


class Report(NamedTuple):
    findings: list[Finding]
    refused: list[Refused]
    ignored: list[Ignored]
    toml: str
    file: str  # where it belongs
    problems: tuple[v1.Problem, ...]  # the agent's list
    seen: snapshot.Snapshot


def make(main: str, *, try_partition: bool = False, candidate: dict[str, str] | None = None) -> Report:
    # The agent is asked first, so that the snapshot includes what it changes when it starts.
    node = facts.gather(main, config_files.find_paths(main))
    now = snapshot.take(main, candidate)
    node = node._replace(observing=now.config.agent.mode == "observe")
    dry_run = snapshot.dry_run(now)
    outcome = dry_run.restart_all(now.config)
    admitted = admission.admit(now.texts, dry_run.containers, dry_run.request)
    after = dry_run.restart_all(admitted.config) if admitted.toml else outcome

    refused, ignored = [], []
    for prediction, with_drop_in in zip(outcome.predictions, after.predictions, strict=True):
        container, pod = prediction.container, prediction.container.pod
        if prediction.refusal:
            obstacle = (
                admitted.obstacles.get(container.id, with_drop_in.refusal) if with_drop_in.refusal else ""
            )
            refused.append(Refused(pod.namespace, pod.name, container.name, prediction.refusal, obstacle))
        profile = prediction.request.profile if prediction.request else ""
        notes = peer_warnings.notes(container, container.runtime or now.listing.runtime, now.config, profile)
        ignored += [Ignored(pod.namespace, pod.name, container.name, note) for note in notes]

    pod_names = [f"{each.pod.namespace}/{each.pod.name}" for each in dry_run.containers]
    programs = [words[0] for words in now.commands]
    others = [
        *conflicts.kubelet(now.kubelet),
        *allocatable.findings(now.kubelet, outcome.pools),
        *conflicts.plugins(programs, node.plugin_files, pod_names),
    ]
    # What the agent has in its list of problems is not said twice.
    others = [each for each in others if each.level == OK or not _agent_lists(each, node)]
    being_refused = 0 if node.observing else _being_refused(node, now)
    findings = [
        *_about_gpus(now.config.paths.host_root),
        *conflicts.kubevirt([*programs, *pod_names]),
        *checks.kernel(node, dry_run.machine, now.config),
        *checks.boot(node, now, outcome.pools),
        *([_tried_partition(node, now, outcome.pools)] if try_partition else []),
        *checks.cgroups(node),
        *checks.runtime(node, now),
        *checks.units(node),
        *checks.agent(node, now),
        *checks.configuration(node, now, outcome),
        *(map(conflicts.while_observing, others) if node.observing else others),
        *([] if now.unreachable else _about_pods(len(dry_run.containers), refused, ignored, being_refused)),
    ]
    file = admission.file_name(main, now.texts) if admitted.toml else ""
    return Report(findings, refused, ignored, admitted.toml, file, node.agent_problems or (), now)


def _tried_partition(node: facts.NodeFacts, now: snapshot.Snapshot, pools: Pools) -> Finding:
    if node.cgroups != 2:
        return Finding("partition", OK, "not tried, as only cgroup v2 needs one")
    shared = pools.shared(now.ledger.taken)
    if shared.bit_count() < 2:
        return Finding(
            "partition", WARNING, "not tried, as it would take the only shared CPU", "stop a pinned pod"
        )
    cpu = shared.bit_length() - 1
    if why := partition_trial.run(now.config.paths.host_root, 1 << cpu):
        remedy = "until that is solved, a container that turns load balancing off does not start"
        return Finding("partition", PROBLEM, f"CPU {cpu} could not be isolated: {why}", remedy)
    return Finding("partition", OK, f"CPU {cpu} was isolated, and given back")


def _agent_lists(finding: Finding, node: facts.NodeFacts) -> bool:
    without_evidence = finding.message.partition(" (")[0]
    return any(problem.message.startswith(without_evidence) for problem in node.agent_problems or ())


def _about_gpus(host_root: str) -> list[Finding]:
    risks = gpus_at_risk.find(host_root)
    return [Finding("gpus", WARNING, f"{risk.label}: {risk.message}", risk.remedy) for risk in risks]


def _being_refused(node: facts.NodeFacts, seen: snapshot.Snapshot) -> int:
    """Such a container does not exist, so the dry run misses it. Without the agent, the checkpoint says."""
    if node.agent_problems is not None:
        return len([each for each in node.agent_problems if each.reason == Reason.REFUSAL_LOOP])
    ledger = seen.ledger
    rows, now = ledger.refusals.rows.values(), Clock(seen.config.paths.run_dir, ledger.node_state.boot).now()
    return len([row for row in rows if row.is_recent(now) and not ledger.was_created_after(row)])


def _about_pods(
    checked: int, refused: list[Refused], ignored: list[Ignored], being_refused: int
) -> list[Finding]:
    found = []
    if being_refused:
        message = f"a creation, resize or start is being refused for {counted(being_refused, 'container')}"
        found.append(Finding("pods", PROBLEM, message, "`bayplan history` and `bayplan explain POD` say why"))
    if refused:
        message = f"{counted(len(refused), 'container')} would be refused at the next restart"
        found.append(Finding("pods", PROBLEM, message, "change the pods, or permit what they ask for"))
    if ignored:
        containers = counted(len({each[:3] for each in ignored}), "container")
        message = f"other projects' annotations are not honoured for {containers}"
        found.append(Finding("pods", WARNING, message, "see docs/annotations.md for what takes their place"))
    return found or [
        Finding("pods", OK, f"{counted(checked, 'container')} checked, and none would be refused")
    ]
