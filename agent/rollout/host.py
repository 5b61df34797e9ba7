"""One job, on the host. The pod has systemd run this, so that it also ends properly if the pod does not."""

import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agent import config_files, files
from agent.api import client
from agent.doctor import config_effects, report, snapshot
from agent.doctor.config_effects import Effect
from agent.errors import SetupError
from agent.host import kubelet_watch
from agent.policy import config
from agent.problem import Problem
from agent.rollout import drop_in, installation, job, releases, verdict
from agent.rollout.installation import Installation
from agent.rollout.job import Job, Result

# After a change of the door or the mode, the runtime has to list its containers again.
_SETTLE_SECONDS = 30
_NO_KUBECONFIG = "the kubelet names no kubeconfig, so nothing is published; set config.cluster.kubeconfig"


class _Trial(NamedTuple):
    effects: list[Effect]
    harm: list[str]
    obstacles: list[str]  # what `doctor` would fail for, as far as that shows beforehand
    problems: list[Problem]  # the agent's list
    observes: bool = False  # so it moves and refuses nobody, and its problems are only what would be


def run(work: Job) -> Result:
    return {job.APPLY: _apply, job.PREVIEW: _preview, job.REMOVE: _remove}[work.action](work)


def _preview(work: Job) -> Result:
    now = installation.current()
    try:
        trial = _try(work, now, _drop_in(work, now.config)[0])
    except SetupError as error:
        return Result(True, f"would fail: {error}")
    summary = verdict.counts(trial.effects)
    details = list(dict.fromkeys([*trial.obstacles, *trial.harm, *map(verdict.sentence, trial.effects)]))
    if trial.obstacles:
        return Result(True, f"would fail: {verdict.first_of(trial.obstacles)}", details)
    return Result(True, f"would harm pods: {summary}" if trial.harm else summary, details)


def _apply(work: Job) -> Result:
    original, previous = (os.path.join(work.folder, name) for name in (releases.ORIGINAL, releases.PREVIOUS))
    now, interrupted = installation.current(), installation.load(previous)
    try:
        text, notes = _drop_in(work, now.config)
        trial = _try(work, now, text)
        failures = trial.obstacles or (
            [] if work.force else [f"it would harm pods: {it}" for it in trial.harm]
        )
    except SetupError as error:
        failures = [str(error)]
    if failures and not interrupted:
        return Result(False, verdict.first_of(failures), failures, as_before=True)

    before, is_first = interrupted or now, not os.path.exists(original)
    if not failures:
        if is_first:
            installation.save(original, before)
        installation.save(previous, before)
        wanted = Installation(now.config, sys.executable, sorted(work.doors), work.required, text)
        if not (failures := _change(work, wanted, None if work.force or trial.observes else trial.problems)):
            os.unlink(previous)
            return Result(True, "applied", [*notes, *map(verdict.sentence, trial.effects)])
    try:
        installation.change_to(before, risk_gpus=work.risk_gpus)
    except (SetupError, OSError) as error:
        return Result(False, f"{verdict.first_of(failures)}. Going back has failed too: {error}", failures)
    os.unlink(previous)
    if is_first:
        Path(original).unlink(missing_ok=True)
    return Result(False, verdict.first_of(failures), failures, as_before=not interrupted)


def _remove(work: Job) -> Result:
    records = [os.path.join(work.folder, name) for name in (releases.ORIGINAL, releases.PREVIOUS)]
    if original := installation.load(records[0]):
        try:
            installation.change_to(original)
        except (SetupError, OSError) as error:
            return Result(False, str(error))
    for record in reversed(records):
        Path(record).unlink(missing_ok=True)
    return Result(True, "removed")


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


def _try(work: Job, now: Installation, text: str) -> _Trial:
    """Changes nothing. It has the dry run of `config check`, beside that of the configuration in force."""
    texts = _texts(now.config, text)
    candidate = config_files.check_on_node(texts)
    found = report.make(now.config, candidate=texts)
    problems, observes = list(map(client.as_problem, found.problems)), candidate.agent.mode == "observe"
    obstacles = verdict.obstacles(found.findings, problems, observes=observes)
    if observes:
        return _Trial([], [], obstacles, problems, observes)
    seen = snapshot.take(now.config)
    if seen.unreachable:
        raise SetupError(f"no container could be checked: {seen.unreachable}")
    dry_run, pools = snapshot.dry_run(seen), seen.ledger.named_pools.rows
    before = dry_run.restart_all(seen.config) if now.python and seen.config.agent.mode != "observe" else None
    after = dry_run.restart_all(candidate)
    old_effects = config_effects.of(before, seen.actual, pools) if before else []
    effects = verdict.new_effects(old_effects, config_effects.of(after, seen.actual, pools), work.own_pods)
    return _Trial(effects, list(verdict.harm(before, after, effects)), obstacles, problems)


def _change(work: Job, wanted: Installation, known: Sequence[Problem] | None) -> list[str]:
    """Returns why the change has to be taken back."""
    try:
        installation.change_to(wanted, risk_gpus=work.risk_gpus)
        failures = _doctor(wanted.config, known)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while failures and time.monotonic() < deadline:
            time.sleep(2)
            failures = _doctor(wanted.config, known)
    except (SetupError, OSError) as error:
        return [str(error)]
    except Exception as error:  # a bug in a new release is what going back is for
        return [f"bayplan has met a bug: {error!r}"]
    return failures


def _doctor(main: str, known: Sequence[Problem] | None) -> list[str]:
    """With None for the problems that are `known`, those of single pods do not count."""
    found = report.make(main)
    listed = list(map(client.as_problem, found.problems))
    failures = verdict.problems_of_the_node(found.findings, listed)
    return failures + ([] if known is None else verdict.new_problems_of_pods(known, listed))


def main(job_file: str, result_file: str) -> None:
    try:
        result = run(Job(**json.loads(files.read(job_file) or "")))
    except (SetupError, OSError) as error:
        result = Result(False, str(error))
    files.replace(result_file, json.dumps(result._asdict()))


if __name__ == "__main__":
    main(*sys.argv[1:])
