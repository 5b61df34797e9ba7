"""The figures beside their targets, as a Markdown table."""

import math
import statistics
from collections.abc import Collection, Iterator

from bench.nri.node import BAYPLAN, NOTHING, Subject
from bench.nri.rows import USUAL

# Samples by title, number of running containers and plugin.
Results = dict[str, dict[int, dict[str, list[float]]]]

# How many times bayplan's median has to fit in the fastest peer's, by title and running containers.
AGAINST_PEERS = {
    ("Create, shared, ms", USUAL): 30,
    ("Create, pinned, slices, ms", USUAL): 25,
    ("Life, pinned, slices, ms", USUAL): 15,
    ("Create, shared, ms", 10): 3,
    ("Create, pinned, slices, ms", 10): 2,
}
# The same against the release of this name.
FIRST_RELEASE = "0.1.0"
AGAINST_FIRST_RELEASE = {("Cold start, ms", USUAL): 2}
# The most that the median may be with 250 running containers.
TARGETS = {
    "Synchronize, ms": 40,
    "Idle memory, MiB": 10,
    "Idle wake-ups a second": 0,
    "CPU time of an hour at rest, s": 2,
    "The same with the cluster's view, s": 5,
    "Busy memory, MiB": 45,
    "Busy memory after a command, MiB": 45,
    "Growth after a tenth of the events, MiB": 1,
    "Cold start behind a sandbox, ms": 10,
    "Cold start, starved, ms": 1600,  # of the runtime's 2 s, the relay gives the agent this much
}
# These may take twice as long as another figure of the same run.
AT_MOST_TWICE = {
    "Create, member, ms": "Create, shared, ms",
    "Create, member, pool grows, ms": "Create, pinned, slices, ms",
    "Create, local, ms": "Create, shared, ms",
}
_BY_WORST = ("Cold start, starved, ms",)
# With more containers, the power of their number by which a figure may grow.
_GROWTH = {"Create, shared, ms": 0, "Create, pinned, slices, ms": 0, "Synchronize, ms": 1}
_NOISE = 1.25


def p99(samples: list[float]) -> float:
    return sorted(samples)[math.ceil(0.99 * len(samples)) - 1]


def verdict(title: str, running: int, results: Results, peers: Collection[str] = ()) -> tuple[str, str]:
    """The target, and whether it is met."""
    by_size = results[title]
    medians = {name: statistics.median(samples) for name, samples in by_size[running].items()}
    fastest = min(medians.keys() & peers, key=medians.__getitem__, default="")
    if fastest and (ratio := AGAINST_PEERS.get((title, running))):
        limit, target = medians[fastest] / ratio, f"{ratio}x {fastest}"
    elif FIRST_RELEASE in medians and (ratio := AGAINST_FIRST_RELEASE.get((title, running))):
        limit, target = medians[FIRST_RELEASE] / ratio, f"{ratio}x {FIRST_RELEASE}"
    elif running == USUAL and (other := results.get(AT_MOST_TWICE.get(title, ""), {}).get(USUAL)):
        limit = 2 * statistics.median(other[BAYPLAN])
        target = f"twice: {limit:.2f}"
    elif title in TARGETS and running == USUAL:
        limit = TARGETS[title]
        target = f"{limit} at worst" if title in _BY_WORST else str(limit)
    elif title in _GROWTH and running > USUAL and USUAL in by_size:
        limit = statistics.median(by_size[USUAL][BAYPLAN]) * (running / USUAL) ** _GROWTH[title] * _NOISE
        target = f"{'linear' if _GROWTH[title] else 'flat'}: {limit:.2f}"
    else:
        return "", ""
    figure = (max if title in _BY_WORST else statistics.median)(by_size[running][BAYPLAN])
    return target, "met" if figure <= limit else "MISSED"


def _cell(name: str, by_name: dict[str, list[float]]) -> str:
    if not (samples := by_name.get(name)):
        return ""
    median, ours = statistics.median(samples), statistics.median(by_name[BAYPLAN])
    text = f"{median:.2f} / {p99(samples):.2f}" if samples[1:] else f"{median:.2f}"
    return f"{text} ({median / ours:.1f}x)" if name not in (BAYPLAN, NOTHING) and ours > 0 else text


def table(results: Results, subjects: list[Subject]) -> Iterator[str]:
    names, peers = [it.name for it in subjects], [it.name for it in subjects if it.is_peer]
    yield f"| Median / 99th percentile | Running | {' | '.join(names)} | Target | |"
    yield "|---|" + "--:|" * (len(names) + 2) + "---|"
    for title, by_size in results.items():
        for running, by_name in by_size.items():
            cells = [_cell(name, by_name) for name in names]
            cells += verdict(title, running, results, peers)
            yield f"| {' | '.join((title, str(running), *cells))} |"
