"""Counts what else runs on a pinned pod's CPUs with each setting, on a test node that is up and has no pods.

The node is emulated, so times would mean nothing. Its host is given work that can reach the pod's CPUs.
"""

import argparse
import json
import statistics
from typing import Any

from testnode import probes, product
from testnode.node import Node
from testnode.pods import container, pod

SETTINGS = {
    "host-processes": "off",
    "load-balancing": "off",
    "interrupts": "off",
    "kernel-work": "off",
    "exec-cpus": "housekeeping",
}
COLUMNS = ("Device interrupts", "`NET_RX` softirqs", "Host threads", "Kernel threads", "Probes")
POLLING_CPU = 5  # the last of the four that an empty node gives
NAME = "poller"

_THREADS_AND_WRITES = """
import os, threading, time
def wake():
    while True: time.sleep(0.2)
for _ in range(32): threading.Thread(target=wake).start()
while True:
    with open("/var/tmp/noise", "w") as file: file.write("x")
    os.sync(); time.sleep(0.5)
"""
_START_WORK = f"""
    systemd-run -q -u noise-threads python3 -c '{_THREADS_AND_WRITES}'
    systemd-run -q -u noise-packets -p CPUAffinity=0 busybox ping -q -i 0.1 10.0.2.2
    echo 1 >/proc/sys/kernel/soft_watchdog
    echo {1 << POLLING_CPU:x} >/sys/class/net/eth0/queues/rx-0/rps_cpus
    for number in $(ls /sys/class/net/eth0/device/../msi_irqs); do
        echo {POLLING_CPU} >/proc/irq/$number/smp_affinity_list
    done
"""
_END_WORK = """
    systemctl stop noise-threads noise-packets; rm -f /var/tmp/noise
    echo 0 >/proc/sys/kernel/soft_watchdog; echo 0 >/sys/class/net/eth0/queues/rx-0/rps_cpus
    for number in $(ls /sys/class/net/eth0/device/../msi_irqs); do
        echo 0-15 >/proc/irq/$number/smp_affinity_list
    done
"""


def poller(settings: dict[str, str]) -> dict[str, Any]:
    """Its probe notes the CPU that it runs on."""
    note_cpu = "read -r stat </proc/self/stat; set -- $stat; echo ${39} >>/tmp/probes"
    probe = {"exec": {"command": ["/bin/sh", "-c", note_cpu]}, "periodSeconds": 2, "timeoutSeconds": 120}
    poll = f"taskset -c {POLLING_CPU} sh -c 'while :; do :; done' & trap exit TERM; wait"
    main = container("main", 4, command=poll) | {"readinessProbe": probe}
    return pod(NAME, main, annotations={f"{name}.bayplan": value for name, value in settings.items()})


def count(node: Node, seconds: int) -> list[int]:
    """For the first four columns."""
    report = json.loads(node.sh(f"bayplan noise {NAME} --seconds {seconds} --json || test $? = 3"))
    if report["lost_events"] or report["stopped"] or not report["traced"]:
        raise SystemExit(f"the counts would be incomplete: {report['blind_spots']}")
    totals = [0, 0, 0, 0]
    for source in report["sources"]:
        kind = source["kind"]
        is_device = kind == "interrupt" and source["owner"].removeprefix("irq ").isdecimal()
        fits = is_device, source["name"] == "NET_RX", kind == "foreign-thread", kind == "kernel-thread"
        totals = [total + (source["count"] if it else 0) for total, it in zip(totals, fits, strict=True)]
    return totals


def row(node: Node, settings: dict[str, str], seconds: int, runs: int) -> list[str]:
    node.apply(poller(settings))
    try:
        node.wait_running(NAME)
        main = probes.container(node, NAME, "main")
        if max(main.cpus) != POLLING_CPU:
            raise SystemExit(f"the pod has CPUs {main.cpus}; run `python3 -m testnode reset` first")
        counts = [count(node, seconds) for _ in range(runs)]
        cpus = list(map(int, node.sh(f"cat /proc/{main.pid}/root/tmp/probes").split()))
    finally:
        node.delete(NAME)
    beside = sum(1 for cpu in cpus if cpu | 1 == POLLING_CPU)
    medians = (str(statistics.median_low(column)) for column in zip(*counts, strict=True))
    return [*medians, f"{beside} of {len(cpus)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, help="of each watch")
    parser.add_argument("--runs", type=int, default=3, help="watches for each row")
    arguments = parser.parse_args()
    rows = {"none": {}, **{f"`{name}: {it}`": {name: it} for name, it in SETTINGS.items()}, "all": SETTINGS}
    node = Node.attach()
    node.put("/etc/bayplan/conf.d/noise.toml", f"tuning.allow = {json.dumps(list(SETTINGS))}")
    node.sh("bayplan install --door nri,wrapper", timeout=product.TIMEOUT)
    try:
        node.sh(_START_WORK)
        print(f"| Setting | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
        for title, settings in rows.items():
            cells = row(node, settings, arguments.seconds, arguments.runs)
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
    finally:
        node.sh(_END_WORK, check=False)
        node.reset()


if __name__ == "__main__":
    main()
