"""Which of Kubernetes' Events the problems and the placements call for, and when each is written. No I/O."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xxhash import xxh64_hexdigest

from agent.cluster.health import Health, timestamp
from agent.gen.rpc.bayplan.cluster.v1 import Inventory, Placement, Problem
from agent.problem import names_in

# By default the API server keeps an Event for an hour after its last write.
RENEW_SECONDS, _KEPT_SECONDS = 1800, 3600
_EXACT_COUNT = 10  # beyond that, a refusal's Event is written when its count has doubled
_MAX_MESSAGE_LENGTH = 1024
_FIGURES = re.compile(r"(?<![\w/.:-])[0-9][\w.,-]*")  # but not the digits in a name


class Event(NamedTuple):
    key: str  # tells it from its object's other Events
    reason: str
    lines: Mapping[str, str]  # the message by container, or under "" for the whole object
    uid: str = ""  # of its pod; empty for the Node
    namespace: str = "default"
    pod: str = ""
    since: float = 0
    times: int = 0  # of a refusal
    is_problem: bool = True

    @property
    def digest(self) -> str:
        return xxh64_hexdigest(f"{self.uid} {self.key}".encode())


class Sent(NamedTuple):
    """An Event as it was last written."""

    lines: Mapping[str, str]
    written: float
    repeats: int = 1  # its count
    times: int = 0
    ended: float = 0  # since when it has had no cause


def of_inventory(inventory: Inventory) -> list[Event]:
    """An observer does nothing to a pod, so it has nothing to say there."""
    if inventory.observing:
        return list(_of_problems(each for each in inventory.problems if not each.label))
    return [*_of_problems(inventory.problems), *_of_placements(inventory.placements)]


def of_health(state: Health) -> Event:
    """For when the agent cannot be asked for its problems."""
    return Event(state.reason, state.reason, {"": state.message})


def _of_problems(problems: Iterable[Problem]) -> Iterator[Event]:
    seen = Counter[tuple[str, str]]()
    for each in problems:
        # A container has one refusal at a time, whatever its words.
        key = f"{each.reason} {each.label} {'' if each.times else _words(each.text)}"
        seen[each.uid, key] += 1
        key, reason = f"{key} {seen[each.uid, key]}", each.reason.title().replace("_", "")
        if each.uid:
            namespace, pod, container = names_in(each.label)
            yield Event(key, reason, {container: each.text}, each.uid, namespace, pod, each.since, each.times)
        else:
            yield Event(key, reason, {each.label: each.text}, since=each.since)


def _of_placements(placements: Iterable[Placement]) -> Iterator[Event]:
    pods: dict[tuple[str, str, str], dict[str, str]] = {}
    for each in placements:
        namespace, pod, container = names_in(each.label)
        line = f"CPUs {each.cpus}, memory {f'nodes {each.mems}' if each.mems else 'not bound'}"
        if each.devices:
            line += f", devices {' '.join(each.devices)}"
        pods.setdefault((each.uid, namespace, pod), {})[container] = line
    for names, lines in pods.items():
        yield Event("placement", "Pinned", lines, *names, is_problem=False)


def _words(text: str) -> str:
    """Without the figures, some of which differ at each look."""
    return _FIGURES.sub("", text)


def next_write(event: Event, old: Sent | None, now: float) -> Sent | None:
    """None if the Event can stay as it is."""
    if old is None:
        return Sent(event.lines, now, max(event.times, 1), event.times)
    if not event.is_problem:
        lines = {**old.lines, **event.lines}  # a container that has stopped keeps its line
        return Sent(lines, now, old.repeats + 1) if lines != old.lines else None
    more = event.times - old.times if event.times >= old.times else event.times
    is_due = (
        old.ended
        or not 0 <= now - old.written < RENEW_SECONDS
        or (more and (old.repeats < _EXACT_COUNT or more >= old.repeats))
        or _words(_message(event.lines)) != _words(_message(old.lines))
    )
    return Sent(event.lines, now, old.repeats + max(more, 1), event.times) if is_due else None


def aged(sent: Mapping[str, Sent], current: Sequence[Event], now: float) -> dict[str, Sent]:
    """Notes which Events have lost their cause, and forgets those that have expired since."""
    by_digest = {each.digest: each for each in current}
    kept = {}
    for digest, old in sent.items():
        if event := by_digest.get(digest):  # a problem that is back is written again, and a placement is not
            kept[digest] = old if event.is_problem else old._replace(ended=0)
        elif now - (ended := old.ended or now) < _KEPT_SECONDS:
            kept[digest] = old._replace(ended=ended)
    return kept


def changes(sent: Sent) -> dict[str, Any]:
    """The fields that a repeat changes."""
    return {"message": _message(sent.lines), "count": sent.repeats, "lastTimestamp": timestamp(sent.written)}


def content(event: Event, sent: Sent, node: str) -> dict[str, Any]:
    if event.uid:
        about = {"kind": "Pod", "namespace": event.namespace, "name": event.pod, "uid": event.uid}
    else:  # `kubectl describe` finds the kubelet's Events by this uid too
        about = {"kind": "Node", "name": node, "uid": node}
    name = f"{about['name'][:200].rstrip('.-')}.{event.digest}"
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": event.namespace, "name": name},
        "involvedObject": {"apiVersion": "v1", **about},
        "type": "Warning" if event.is_problem else "Normal",
        "reason": event.reason,
        "source": {"component": "bayplan", "host": node},
        "reportingComponent": "bayplan",
        "reportingInstance": node,
        "firstTimestamp": timestamp(min(event.since or sent.written, sent.written)),
        **changes(sent),
    }


def _message(lines: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {line}" if name else line for name, line in lines.items())[
        :_MAX_MESSAGE_LENGTH
    ]
