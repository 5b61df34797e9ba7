"""Whether a change would harm a node's pods, and whether the node is healthy after it. No I/O."""

from collections.abc import Collection, Iterator, Sequence

from agent.doctor import config_effects
from agent.doctor.config_effects import Effect
from agent.doctor.findings import PROBLEM, Finding
from agent.engine.dry_run import Outcome
from agent.errors import counted
from agent.problem import CURED_BY_RESTART, Problem, Reason
from agent.topology import cpulist

_ABOUT_THE_INSTALLATION = ("agent", "door", "units")
_OTHER_MANAGERS = (Reason.KUBELET_MANAGER_ON, Reason.OTHER_NRI_PLUGIN)
# These name no pod, but follow from what runs on the node.
_OF_SEVERAL_PODS = (
    Reason.GROUP_WIDENED,
    Reason.MEMORY_SHORT,
    Reason.NO_SHARED_CPUS,
    Reason.POOL_SIZE_WRONG,
    Reason.REQUESTS_DO_NOT_FIT,
)
_WHEN = {
    config_effects.AT_ONCE: "changes at once",
    config_effects.AT_RESTART: "changes at its next restart",
    config_effects.REFUSED: "would be refused at its next restart",
    config_effects.ON_RESERVED: "would be on reserved CPUs",
}


def new_effects(before: Sequence[Effect], after: Sequence[Effect], own_pods: str) -> list[Effect]:
    """A container that is refused already, or on reserved CPUs, is no worse off if the reason changes."""

    def identity(effect: Effect) -> tuple[str, ...]:
        return effect[:4] if effect.kind in config_effects.NEED_ATTENTION else effect

    known = set(map(identity, before))
    return [each for each in after if identity(each) not in known and not each.label.startswith(own_pods)]


def harm(before: Outcome | None, after: Outcome, effects: Sequence[Effect]) -> Iterator[str]:
    """`before` is None where bayplan changes no container yet. `effects` are the new ones."""
    yield from (sentence(each) for each in effects if each.kind in config_effects.NEED_ATTENTION)
    for label in sorted(_losing_cpus(after) - (_losing_cpus(before) if before else set())):
        yield f"{label} would lose its own CPUs at its next restart"
    if not after.requests_fit and (before is None or before.requests_fit):
        yield f"the shared containers' requests would not fit on CPUs {cpulist.render(after.shared)}"


def sentence(effect: Effect) -> str:
    return f"{effect.label} {_WHEN[effect.kind]}: {effect.message}"


def counts(effects: Sequence[Effect]) -> str:
    found = {
        kind: len({each.label for each in effects if each.kind == kind}) for kind in config_effects.KINDS
    }
    return (
        ", ".join(f"{count} {kind}" for kind, count in found.items() if count) or "no container is affected"
    )


def first_of(sentences: Sequence[str]) -> str:
    more = f" (and {counted(len(sentences) - 1, 'other')})" if sentences[1:] else ""
    return sentences[0] + more


def obstacles(findings: Sequence[Finding], listed: Sequence[Problem], *, observes: bool) -> list[str]:
    """What `doctor` finds before a change, and the change cannot solve. `listed` is the agent's list."""
    lasting = (Reason.BYPASS_ON,) if observes else (Reason.BYPASS_ON, *_OTHER_MANAGERS)
    return problems_of_the_node(
        [each for each in findings if each.check not in _ABOUT_THE_INSTALLATION],
        [each for each in listed if each.reason in lasting],
    )


def problems_of_the_node(findings: Sequence[Finding], listed: Sequence[Problem]) -> list[str]:
    """What `doctor` fails for, apart from pods. Its findings repeat the agent's list, without the reasons."""
    repeated = {each._replace(remedy="").sentence for each in listed}
    own = [
        f"{each.message}; {each.remedy}"
        for each in findings
        if each.level == PROBLEM and each.check != "pods" and each.message not in repeated
    ]
    return [
        f"doctor fails: {it}" for it in (*own, *(each.sentence for each in listed if not _is_of_pods(each)))
    ]


def new_problems_of_pods(before: Collection[Problem], after: Sequence[Problem]) -> list[str]:
    """One pod's own mistake must not stop every rollout, nor one that only started before bayplan."""
    known = {(each.reason, each.container) for each in before}
    return [
        f"doctor fails: {each.sentence}"
        for each in after
        if _is_of_pods(each)
        and each.reason not in CURED_BY_RESTART
        and (each.reason, each.container) not in known
    ]


def _is_of_pods(problem: Problem) -> bool:
    return bool(problem.container) or problem.reason in _OF_SEVERAL_PODS


def _losing_cpus(outcome: Outcome) -> set[str]:
    return {
        each.container.label
        for each in outcome.predictions
        if each.grant and each.grant.request.pinned and each.request and not each.request.pinned
    }
