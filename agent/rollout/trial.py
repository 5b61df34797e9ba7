"""What a job's configuration would do to this node. It changes nothing."""

from typing import NamedTuple

from agent import config_files
from agent.api import client
from agent.doctor import config_effects, report, snapshot
from agent.doctor.config_effects import Effect
from agent.errors import SetupError
from agent.host import kubelet_watch
from agent.policy import config
from agent.policy.config import Config
from agent.problem import Problem
from agent.rollout import drop_in, installation, verdict
from agent.rollout.installation import Installation
from agent.rollout.job import Job

_NO_KUBECONFIG = "the kubelet names no kubeconfig, so nothing is published; set config.cluster.kubeconfig"


class Trial(NamedTuple):
    drop_in: str
    notes: list[str]  # for the operator
    obstacles: list[str]  # what `doctor` would fail for, as far as that shows beforehand
    problems: list[Problem]  # the agent's list
    observes: bool  # so it moves and refuses nobody, and its problems are only what would be
    effects: list[Effect]
    harm: list[str]


def run(work: Job, now: Installation) -> Trial:
    """Raises SetupError if the configuration is wrong here, or no container can be checked."""
    text, notes = _drop_in(work, now.config)
    texts = _texts(now.config, text)
    candidate = config_files.check_on_node(texts)
    found = report.make(now.config, candidate=texts)
    problems, observes = list(map(client.as_problem, found.problems)), candidate.agent.mode == "observe"
    obstacles = verdict.obstacles(found.findings, problems, observes=observes)
    effects, harm = ([], []) if observes else _compare(work, now, found.seen, candidate)
    return Trial(text, notes, obstacles, problems, observes, effects, harm)


def _compare(
    work: Job, now: Installation, seen: snapshot.Snapshot, candidate: Config
) -> tuple[list[Effect], list[str]]:
    """The dry run of `config check`, beside that of the configuration in force: new effects, and harm."""
    if seen.unreachable:
        raise SetupError(f"no container could be checked: {seen.unreachable}")
    old = config_files.complete(
        config_files.in_force(now.config).config, seen.config.paths, lambda: seen.kubelet
    )
    dry_run, pools = snapshot.dry_run(seen._replace(config=old)), seen.ledger.named_pools.rows
    before = dry_run.restart_all(old) if now.python and old.agent.mode != "observe" else None
    after = dry_run.restart_all(candidate)
    old_effects = config_effects.of(before, seen.actual, pools) if before else []
    effects = verdict.new_effects(old_effects, config_effects.of(after, seen.actual, pools), work.own_pods)
    return effects, list(verdict.harm(before, after, effects))


def _drop_in(work: Job, main: str) -> tuple[str, list[str]]:
    """The text, and notes for the operator."""
    text = drop_in.render(work.revision, work.tables)
    loaded = config.parse(_texts(main, text))
    if not work.cluster_view or loaded.cluster.kubeconfig:
        return text, []
    # Each distribution keeps it in another place.
    if not (kubeconfig := kubelet_watch.find(loaded.paths).flags.get("kubeconfig")):
        return text, [_NO_KUBECONFIG]
    view = "clusterView", {"cluster": {"kubeconfig": kubeconfig}}
    return drop_in.render(work.revision, [view, *work.tables]), []


def _texts(main: str, text: str) -> dict[str, str]:
    """As the agent would read them, with this drop-in."""
    texts = config_files.read(main) | {str(installation.drop_in_path(main)): text}
    return dict(sorted(texts.items(), key=lambda item: (item[0] != main, item[0])))
