"""The containers that are being refused, and the running ones that would be at their next restart."""

from collections.abc import Callable, Iterable, Iterator

from agent.engine.problem_file import ProblemFile, Retrying
from agent.environment import Environment
from agent.placement.ledger import Ledger
from agent.placement.records import Refused
from agent.problem import Problem, Reason
from agent.workload import Pod

_EVENTS = {"create": "creation", "update": "resize"}


def note_refusal(file: ProblemFile, row: Refused, pod: Pod) -> None:
    if pod.standalone:  # its user has seen the error, and nothing tries again
        return
    content, key = file.content, row.container_key
    earlier = content.retrying.get(key)
    retrying = Retrying(pod.sandbox, pod.cgroup, earlier.since if earlier else row.first)
    if retrying != earlier:
        file.keep(content._replace(retrying={**content.retrying, key: retrying}))
        file.save()  # or a kill would hide it until the kubelet tries again


def note_ended(file: ProblemFile, ledger: Ledger, pod: Pod) -> None:
    """Its refusals stay in the ledger, since `explain` still shows them."""
    if any(row.uid == pod.uid for row in ledger.refusals.rows.values()):
        _keep_only(file, lambda sandbox: sandbox != pod.sandbox)


def note_synchronized(file: ProblemFile, ledger: Ledger, pods: Iterable[Pod]) -> None:
    """The runtime has only these pods. And it answers again, so a dry run that has failed is due.

    One is also due if a container lacks something, since the remedy is often a restart.
    """
    if file.content.restarts.failure or any(grant.unmet for grant in ledger.grants.rows.values()):
        restarts = file.content.restarts._replace(inputs=0)
        file.keep(file.content._replace(restarts=restarts))
    if ledger.refusals.rows:
        _keep_only(file, {pod.sandbox for pod in pods}.__contains__)


def _keep_only(file: ProblemFile, is_alive: Callable[[str], bool]) -> None:
    left = {key: each for key, each in file.content.retrying.items() if is_alive(each.sandbox)}
    file.keep(file.content._replace(retrying=left))


def loops(file: ProblemFile, environment: Environment, ledger: Ledger) -> list[Problem]:
    """Also forgets those that are over."""
    rows = ledger.refusals.rows
    going_on = {
        key: each
        for key, each in file.content.retrying.items()
        if key in rows and _goes_on(environment, ledger, rows[key], each)
    }
    file.keep(file.content._replace(retrying=going_on))
    return [_loop(environment, rows[key], each.since) for key, each in going_on.items()]


def _goes_on(environment: Environment, ledger: Ledger, row: Refused, retrying: Retrying) -> bool:
    tree, grant = environment.tree, ledger.grants.by_container_key.get(row.container_key)
    if tree.version and not tree.exists(retrying.pod_cgroup):  # the OCI door is not told of a pod's end
        return False
    if row.event == "update" and grant is None:
        return False
    if not environment.applies:  # the container runs all the same, so the kubelet does not try again
        return grant is not None or row.is_recent(environment.now())
    return row.is_recent(environment.now()) and not ledger.was_created_after(row)


def _loop(environment: Environment, row: Refused, since: float) -> Problem:
    verb = "is being" if environment.applies else "would be"
    message = f"its {_EVENTS.get(row.event, row.event)} {verb} refused: {row.message}"
    return Problem(Reason.REFUSAL_LOOP, message, container=row.label, since=since)


def at_restart(file: ProblemFile, ledger: Ledger) -> Iterator[Problem]:
    """As the last dry run found them, without the containers that have ended since."""
    restarts = file.content.restarts
    for container_id, refusal in restarts.refusals.items():
        if grant := ledger.grants.rows.get(container_id):
            message = f"it runs, but would be refused at its next restart: {refusal}"
            yield Problem(Reason.RESTART_REFUSED, message, container=grant.label)
    if restarts.failure:
        yield Problem(
            Reason.RESTART_CHECK_FAILED,
            f"it is not known whether the containers could restart: {restarts.failure}",
            "see `bayplan doctor`, and then run `bayplan reconcile`",
        )


def restartable(file: ProblemFile, ledger: Ledger) -> set[str]:
    """The containers whose settings were refused, and which the last dry run has admitted."""
    rows = ledger.grants.rows
    return {rows[key].label for key in file.content.restarts.restartable if key in rows}
