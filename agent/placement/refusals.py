"""A short record of refusals, since a refused container leaves nothing else behind to explain."""

from agent.placement.ledger import Ledger, Refused, seat
from agent.workload import Container

# The kubelet retries for ever and a controller may make pod after pod, so the record must not grow.
MOST = 64
_LONGEST = 2000


def note(
    ledger: Ledger, container: Container, event: str, message: str, now: float, crowded: bool = False
) -> None:
    pod, table = container.pod, ledger.refusals
    key = seat(pod.uid, container.name)
    row = Refused(pod.uid, pod.namespace, pod.name, container.name, event, message[:_LONGEST], now, now)
    if earlier := table.rows.get(key):
        row = row._replace(first=earlier.first, times=earlier.times + 1)
    elif len(table.rows) >= MOST:
        table.put(min(table.rows, key=lambda other: table.rows[other].last), None)
    if crowded:
        row = row._replace(crowded_since=(earlier and earlier.crowded_since) or now)
    table.put(key, row)
