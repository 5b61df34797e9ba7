"""An operator's change to the governor and the frequency range of a running container.

It is kept in the grant, beside the request. So the request still says what the pod asked for, and the change
ends with the container.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from agent.errors import NotPermitted, Refusal, quoted
from agent.placement import pod_level
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant
from agent.policy import resizing, settings, tuning
from agent.policy.config import Config
from agent.policy.request import AS_REQUESTED, OperatorTuning
from agent.policy.settings import Setting
from agent.policy.values import listed


def parse(governor: str, frequency: str) -> OperatorTuning:
    """An empty text leaves that setting as it is. Raises Refusal."""
    values: dict[str, Any] = {}
    for name, text in zip(OperatorTuning._fields, (governor, frequency), strict=True):
        try:
            if text:
                values[name] = settings.TABLE[name].parser(text)
        except ValueError as error:
            raise Refusal(f"{quoted(text)} is not a {name}; {error}") from None
    return AS_REQUESTED._replace(**values)


def chosen(name: str, found: Sequence[Grant], *, reset: bool) -> Grant:
    """The one that is meant, among the containers that fit a name. Raises Refusal."""
    if not found:
        raise Refusal(f"{quoted(name)} has no container here; see `bayplan status`")
    changed = [grant for grant in found if reset and grant.by_operator != AS_REQUESTED]
    meant = changed or [grant for grant in found if grant.cpus] or found
    if len(meant) == 1:
        return meant[0]
    if not (changed or meant[0].cpus):
        raise Refusal(f"no container of {quoted(name)} has CPUs of its own; see `bayplan explain`")
    raise Refusal(f"{quoted(name)} fits {', '.join(sorted(grant.label for grant in meant))}; name one")


def changed(ledger: Ledger, config: Config, grant: Grant, change: OperatorTuning) -> Grant:
    """The grant with this change on top of earlier ones, not yet in the ledger. Raises Refusal."""
    names = settings.shown(change)
    if why := _obstacle(ledger, grant, names):
        raise Refusal(why)
    after = grant._replace(by_operator=change.over(grant.by_operator))
    _check_permissions(config, after, names, "{}")
    return after


def check_growth(config: Config, before: Grant, after: Grant) -> None:
    """Added CPUs need today's permission for an operator's settings, as for the pod's own."""
    if after.by_operator == AS_REQUESTED or after.cpus.bit_count() <= before.cpus.bit_count():
        return
    try:
        _check_permissions(config, after, after.set_by_operator, "{}, which an operator has set,")
    except NotPermitted as refusal:
        raise Refusal(f"{refusal}, or run `bayplan tune {after.label} --reset`") from None


def _check_permissions(config: Config, grant: Grant, names: Iterable[str], origin: str) -> None:
    asked = {name: Setting(getattr(grant.tuning, name), origin.format(name), True) for name in names}
    resizing.check_today(asked, grant.request, grant.namespace, config)


def _obstacle(ledger: Ledger, grant: Grant, names: Iterable[str]) -> str:
    request, label = grant.request, grant.label
    if grant.placement.pod_cpus and (holder := pod_level.holder(ledger.grants.in_pod(grant.uid))):
        return f"{label} shares its pod's CPUs; to tune them all, name {holder.label}, which holds them"
    if not grant.cpus:
        cause, remedy = (request.kept_shared, "restart it") if request.pinnable else request.why_not_pinned()
        return f"{label} has no CPUs of its own to tune, because {cause}; {remedy}"
    if not grant.placement.is_exclusive:
        return f"all CPUs of {label} are offline; bring them back, or restart it"
    if grant.phase != STARTED:
        return f"{label} has not started; try again when it runs"
    # The grant does not name the runtime handler. Only one that a profile names has any tuning.
    if grant.virtual and request.tuned == tuning.NONE:
        return (
            f"{label} is in a virtual pod, which is not tuned; start it with a profile that has a governor "
            "or a frequency, and names its runtime handler in virtual_handlers"
        )
    for name in names:
        if name in request.left_to_runtime:
            return (
                f"CRI-O sets the {name} of {label}, and a file must have one writer; create the pod with "
                f"{name}.bayplan in place of CRI-O's annotation"
            )
    return ""


def reasons(grant: Grant) -> Iterator[str]:
    """For `explain`."""
    if grant.by_operator == AS_REQUESTED:
        return
    asked = settings.shown(grant.request.tuning)
    for name, value in (grant.set_by_operator or settings.shown(grant.by_operator)).items():
        own = f"{name}={asked[name]}" if name in asked else f"no {name}"
        lasts = "until it ends" if grant.cpus else "which has no effect while it holds no CPUs"
        yield f"an operator set {name}={value}, {lasts}; its pod asked for {own}"


def outcome(before: Grant, after: Grant) -> str:
    """For the command and the history."""
    old, new = settings.shown(before.tuning), settings.shown(after.tuning)
    host = "the host's"
    steps = [
        f"{name} from {old.get(name, host)} to {new.get(name, host)}"
        for name in OperatorTuning._fields
        if old.get(name) != new.get(name)
    ]
    done = f"changed {listed(steps, 'and')}" if steps else "changed nothing on its CPUs"
    return f"{done}; it has no setting from an operator now" if after.by_operator == AS_REQUESTED else done
