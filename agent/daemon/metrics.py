"""Prometheus metrics, as a file for node_exporter's textfile collector."""

import contextlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from agent import files
from agent.api import pool_summary
from agent.engine.view import View
from agent.policy import settings
from agent.problem import Problem, Reason
from agent.state.history import EVENTS
from agent.text import printable
from agent.topology.sysfs import UNKNOWN_SIZE

COUNTERS = "counters.json"

_STARTS = ""  # among the counts of events
_POOLS = (*settings.PINNED, settings.SHARED, settings.RESERVED, settings.UNTOUCHED)
_LOCALITIES = (settings.SOCKET, settings.NUMA_NODE, settings.CACHE, settings.DEVICES)
_LONGEST_LABEL = 253  # as for a name in Kubernetes
_MOST_PODS = 20  # with a series of their own, for each reason

Samples = Mapping[tuple[str, ...], float]  # by the labels' values


class Metrics:
    def __init__(self, view: View) -> None:
        self._view, self._paths = view, view.paths
        self._unsaved = Counter({_STARTS: 1})

    def count(self, event: str) -> None:
        self._unsaved[event] += 1

    def write(self) -> None:
        """Raises OSError. The counters are saved first, so that none goes back if the agent is killed."""
        path = os.path.join(self._paths.run_dir, COUNTERS)
        counts = _saved(path) + self._unsaved
        if self._unsaved:
            files.replace(path, json.dumps(counts))
            self._unsaved.clear()
        _publish(self._paths.metrics, "".join(_families(self._view, counts)))


def _saved(path: str) -> Counter[str]:
    try:
        return Counter({event: int(number) for event, number in json.loads(files.read(path) or "").items()})
    except (ValueError, TypeError, AttributeError, OverflowError):
        return Counter()


def _publish(path: str, text: str) -> None:
    """The folder may belong to node_exporter's user, so no link that is found in it is followed."""
    folder, draft = os.path.dirname(path), f"{path}.new"
    if not os.path.isdir(folder):
        os.makedirs(folder)
        os.chmod(folder, 0o755)  # whatever the umask
    with contextlib.suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "xb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text.encode())
    os.replace(draft, path)


def _families(view: View, counts: Counter[str]) -> Iterator[str]:
    pools, grants = view.pools, view.ledger.grants
    mode = view.mode
    runtime = " ".join(view.ledger.node_state.runtime).strip()
    yield _family("info", "Always 1.", ("mode", "runtime"), {(mode, _label(runtime)): 1})
    yield _family("written_timestamp_seconds", "When this file was written.", (), {(): int(time.time())})
    yield from _of_problems(view.problems())

    named = pool_summary.of(pools, view.ledger)
    masks: dict[tuple[str, ...], int] = {
        (settings.EXCLUSIVE,): grants.held,
        (settings.SHARED,): pools.shared(view.ledger.taken),
        **{(settings.SHARED, pool.name): pool.cpus for pool in named},
        (settings.RESERVED,): pools.reserved,
        (settings.ISOLATED,): pools.isolated & ~grants.held,
    }
    nodes = [node for node in pools.machine.nodes.values() if node.cpus]
    cpus: Samples = {(str(n.id), *pool): (n.cpus & m).bit_count() for n in nodes for pool, m in masks.items()}
    yield _family("cpus", "Online CPUs in each pool.", ("numa_node", "pool", "cpu_pool"), cpus)

    places = [
        (kind, node)
        for kind, sizes in pools.capacity.items()
        for node, size in sizes.items()
        if size < UNKNOWN_SIZE // 2
    ]
    for name, meaning, sizes in (
        ("memory_allocatable_bytes", "Memory that containers may be charged.", pools.capacity),
        ("memory_charged_bytes", "The limits of the containers that are bound to a node.", grants.charged),
    ):
        memory: Samples = {(str(node), kind): sizes.get(kind, {}).get(node, 0) for kind, node in places}
        yield _family(name, meaning, ("numa_node", "kind"), memory)

    in_pool = Counter(grant.request.pool for grant in grants.rows.values())
    in_pool[settings.SHARED] -= sum(pool.members for pool in named)
    containers: dict[tuple[str, ...], float] = {(pool,): in_pool[pool] for pool in _POOLS}
    containers |= {(settings.SHARED, pool.name): pool.members for pool in named}
    yield _family("containers", "Containers in each pool.", ("pool", "cpu_pool"), containers)
    yield from _of_named_pools(named)
    yield from _of_local_containers(view)

    # There are no more of these than CPUs. A pod and its successor may have one name for a while.
    held: Counter[tuple[str, ...]] = Counter()
    for grant in grants.pinned.values():
        held[tuple(map(_label, (grant.namespace, grant.pod, grant.name)))] += len(grant.placement.cpu_order)
    labels = "namespace", "pod", "container"
    yield _family("container_exclusive_cpus", "CPUs that a container has to itself.", labels, held)

    events: Samples = {(_label(event),): counts[event] for event in sorted({*EVENTS, *counts} - {_STARTS})}
    yield _family("events_total", "Decisions and refusals since the boot.", ("event",), events)
    yield _family("agent_starts_total", "Starts of the agent since the boot.", (), {(): counts[_STARTS]})


def _of_named_pools(pools: Sequence[pool_summary.PoolSummary]) -> Iterator[str]:
    labels = ("cpu_pool",)
    most: Samples = {(pool.name,): pool.configured.most for pool in pools if pool.configured.most}
    yield _family(
        "cpu_pool_max_cpus", "The CPUs that a named pool may have, if it has a limit.", labels, most
    )
    requested: Samples = {(pool.name,): pool.requested_millicpus / 1000 for pool in pools}
    yield _family("cpu_pool_requested_cpus", "What a named pool's members request.", labels, requested)


def _of_local_containers(view: View) -> Iterator[str]:
    grants = view.ledger.grants
    local: Counter[tuple[str, ...]] = Counter({(locality,): 0 for locality in _LOCALITIES})
    widened = local.copy()
    for (locality, _), members in grants.by_unit.items():
        local[locality,] += len(members)
    widened.update((grant.request.locality,) for grant in grants.widened.values())
    yield _family("local_containers", "Shared containers that have a locality.", ("locality",), local)
    meaning = "Those of them that run on the whole shared pool for want of room."
    yield _family("widened_containers", meaning, ("locality",), widened)


def _of_problems(problems: Sequence[Problem]) -> Iterator[str]:
    yield _family("problems", "Problems that `bayplan status` explains.", (), {(): len(problems)})

    by_reason: Counter[tuple[str, ...]] = Counter({(str(reason),): 0 for reason in Reason})
    pods: dict[str, Counter[tuple[str, ...]]] = {}
    for problem in sorted(problems, key=lambda each: each.since):
        reason = _label(problem.reason)
        by_reason[reason,] += 1
        if problem.container:
            namespace, pod, _ = problem.names
            pods.setdefault(reason, Counter())[reason, _label(namespace), _label(pod)] += 1
    yield _family("reason_problems", "Problems with each reason.", ("reason",), by_reason)

    oldest = {labels: count for each in pods.values() for labels, count in list(each.items())[:_MOST_PODS]}
    meaning = f"Problems of a pod. For each reason, only the {_MOST_PODS} pods that have had it longest."
    yield _family("pod_problems", meaning, ("reason", "namespace", "pod"), oldest)


def _family(name: str, meaning: str, labels: tuple[str, ...], samples: Samples) -> str:
    """A sample may have values for only the first labels."""
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = [f"# HELP bayplan_{name} {meaning}\n", f"# TYPE bayplan_{name} {kind}\n"]
    for values, number in samples.items():
        pairs = ",".join(f'{label}="{value}"' for label, value in zip(labels, values, strict=False))
        selector = "{" + pairs + "}" if pairs else ""
        lines.append(f"bayplan_{name}{selector} {number}\n")
    return "".join(lines)


def _label(text: str) -> str:
    return printable(text[:_LONGEST_LABEL]).replace("\\", r"\\").replace('"', r"\"")
