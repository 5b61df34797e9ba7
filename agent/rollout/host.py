"""One job, on the host. The pod has systemd run this, so that it also ends properly if the pod does not."""

import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from agent import files
from agent.api import client
from agent.doctor import report
from agent.errors import SetupError
from agent.problem import Problem
from agent.rollout import installation, job, releases, trial, verdict
from agent.rollout.installation import Installation
from agent.rollout.job import Job, Result

# After a change of the door or the mode, the runtime has to list its containers again.
_DOCTOR_SECONDS = 30


def run(work: Job) -> Result:
    return {job.APPLY: _apply, job.PREVIEW: _preview, job.REMOVE: _remove}[work.action](work)


def _preview(work: Job) -> Result:
    now = installation.current()
    try:
        tried = trial.run(work, now)
    except SetupError as error:
        return Result(True, f"would fail: {error}")
    summary = verdict.counts(tried.effects)
    details = list(dict.fromkeys([*tried.obstacles, *tried.harm, *map(verdict.sentence, tried.effects)]))
    if tried.obstacles:
        return Result(True, f"would fail: {verdict.first_of(tried.obstacles)}", details)
    return Result(True, f"would harm pods: {summary}" if tried.harm else summary, details)


def _apply(work: Job) -> Result:
    """The record of the previous installation exists for as long as the host may be between two."""
    original, previous = _records(work)
    now, unfinished = installation.current(), installation.load(previous)
    try:
        tried = trial.run(work, now)
    except SetupError as error:
        return _refuse(work, [str(error)], unfinished)
    if tried.obstacles:
        return _refuse(work, tried.obstacles, unfinished)
    if tried.harm and not work.force:
        return _refuse(work, [f"it would harm pods: {it}" for it in tried.harm], unfinished)

    before, is_first = unfinished or now, not os.path.exists(original)
    if is_first:
        installation.save(original, before)
    installation.save(previous, before)
    wanted = Installation(now.config, sys.executable, sorted(work.doors), work.required, tried.drop_in)
    if failures := _change(work, wanted, None if work.force or tried.observes else tried.problems):
        records = [previous, original] if is_first else [previous]
        return _go_back(work, before, records, _failed(failures, as_before=not unfinished))
    os.unlink(previous)
    return Result(True, "applied", [*tried.notes, *map(verdict.sentence, tried.effects)])


def _refuse(work: Job, failures: list[str], unfinished: Installation | None) -> Result:
    """This job has changed nothing, but an earlier one may have been interrupted."""
    if unfinished is None:
        return _failed(failures, as_before=True)
    _, previous = _records(work)
    return _go_back(work, unfinished, [previous], _failed(failures, as_before=False))


def _go_back(work: Job, before: Installation, records: list[str], result: Result) -> Result:
    """If that fails, the records stay, so that the next job tries again."""
    try:
        installation.change_to(before, risk_gpus=work.risk_gpus)
    except (SetupError, OSError) as error:
        return Result(False, f"{result.summary}. Going back has failed too: {error}", result.details)
    for record in records:
        os.unlink(record)
    return result


def _failed(failures: list[str], *, as_before: bool) -> Result:
    return Result(False, verdict.first_of(failures), failures, as_before)


def _remove(work: Job) -> Result:
    original, previous = _records(work)
    if before := installation.load(original):
        try:
            installation.change_to(before)
        except (SetupError, OSError) as error:
            return Result(False, str(error))
    for record in previous, original:
        Path(record).unlink(missing_ok=True)
    return Result(True, "removed")


def _records(work: Job) -> tuple[str, str]:
    return os.path.join(work.folder, releases.ORIGINAL), os.path.join(work.folder, releases.PREVIOUS)


def _change(work: Job, wanted: Installation, known: Sequence[Problem] | None) -> list[str]:
    """Returns why the change has to be taken back."""
    try:
        installation.change_to(wanted, risk_gpus=work.risk_gpus)
        failures = _doctor(wanted.config, known)
        deadline = time.monotonic() + _DOCTOR_SECONDS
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
