"""Times containerd's own CreateContainer and StartContainer, with bayplan and with its relay stopped.

It needs a test node that is up and has no pods. Without KVM that is emulated, so only the ratios mean much.
"""

import argparse
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from testnode.node import Node
from testnode.pods import container, pod

CALLS = "CreateContainer", "StartContainer"
CONTAINERS_IN_A_POD = 4
NAME = "timed"

_LINE = re.compile(rf'msg="({"|".join(CALLS)}) ')


def durations(journal: str) -> Iterator[tuple[str, float]]:
    """In milliseconds. containerd logs the start and the end of each call, and they come one at a time."""
    started = {}
    for entry in map(json.loads, journal.splitlines()):
        if found := _LINE.search(entry["MESSAGE"]):
            call, now = found[1], int(entry["__MONOTONIC_TIMESTAMP"]) / 1000
            if " returns " in entry["MESSAGE"]:
                yield call, now - started.pop(call)
            else:
                started[call] = now


def run_pod(node: Node, *, pinned: bool) -> list[tuple[str, float]]:
    cursor = json.loads(node.sh("journalctl -n 1 -o json"))["__CURSOR"]
    names = (f"c{number}" for number in range(CONTAINERS_IN_A_POD))
    node.apply(pod(NAME, *(container(name, 2 if pinned else 0.1, guaranteed=pinned) for name in names)))
    try:
        node.wait_running(NAME)
        return list(durations(node.sh(f"journalctl -u containerd -o json --after-cursor '{cursor}'")))
    finally:
        node.delete(NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=4, help="pods for each figure")
    turns, node = parser.parse_args().turns, Node.attach()
    samples = defaultdict(list)
    node.put("/etc/bayplan/conf.d/bench.toml", "agent.idle_seconds = 3600")
    try:
        run_pod(node, pinned=True)  # the first one loads much
        for action in ("stop", "start") * turns:
            node.sh(f"systemctl {action} bayplan-relay.service")
            for kind in "shared", "pinned":
                for call, milliseconds in run_pod(node, pinned=kind == "pinned"):
                    samples[kind, call, action].append(milliseconds)
    finally:
        node.reset()
    print("| Median, ms | Without bayplan | With bayplan |\n|---|--:|--:|")
    for kind, call in dict.fromkeys(key[:2] for key in samples):
        without, with_it = (statistics.median(samples[kind, call, action]) for action in ("stop", "start"))
        print(f"| {call}, {kind} | {without:.0f} | {with_it:.0f} |")


if __name__ == "__main__":
    main()
