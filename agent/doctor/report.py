"""Runs the checks of `bayplan doctor`, and collects their results."""

from typing import NamedTuple

from agent import config_files
from agent.doctor import admission, checks, conflicts, facts, snapshot
from agent.doctor.findings import OK, PROBLEM, WARNING, Finding
from agent.engine.dry_run import Stage
from agent.errors import counted
from agent.policy import peer_warnings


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


def make(main: str) -> Report:
    # The agent is asked first, so that the snapshot includes what it changes when it starts.
    node = facts.gather(main, config_files.find_paths(main))
    now = snapshot.take(main)
    node = node._replace(observing=now.config.agent.mode == "observe")
    stage = Stage(now)
    rehearsal = stage.play(now.config)
    admitted = admission.admit(now.texts, stage.containers, stage.request)
    after = stage.play(admitted.config) if admitted.toml else rehearsal

    refused, ignored = [], []
    for fate, later in zip(rehearsal.fates, after.fates, strict=True):
        container, pod = fate.container, fate.container.pod
        if fate.refusal:
            obstacle = later.refusal and admitted.obstacles.get(container.id, later.refusal)
            refused.append(Refused(pod.namespace, pod.name, container.name, fate.refusal, obstacle))
        if fate.request:
            notes = [note for note in fate.request.notes if note.startswith(peer_warnings.START)]
        else:
            notes = peer_warnings.notes(pod.annotations, container.name, now.listing.runtime)
        ignored += [Ignored(pod.namespace, pod.name, container.name, note) for note in notes]

    pod_names = [f"{each.pod.namespace}/{each.pod.name}" for each in stage.containers]
    others = [
        *conflicts.kubelet(now.kubelet, now.config.cpu.reserved or 0),
        *conflicts.plugins((words[0] for words in now.commands), node.plugin_files, pod_names),
    ]
    findings = [
        *checks.kernel(node, stage.machine, now.config),
        *checks.cgroups(node),
        *checks.runtime(node, now),
        *checks.units(node),
        *checks.agent(node, now),
        *checks.configuration(now, rehearsal),
        *(map(conflicts.while_observing, others) if node.observing else others),
        *([] if now.unreachable else _about_pods(len(stage.containers), refused, ignored)),
    ]
    file = admission.file_name(main, now.texts) if admitted.toml else ""
    return Report(findings, refused, ignored, admitted.toml, file)


def _about_pods(checked: int, refused: list[Refused], ignored: list[Ignored]) -> list[Finding]:
    found = []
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
