"""Tells a lack of room from a request that this node could never meet."""

from agent.errors import NoRoom, Refusal
from agent.placement import lifecycle
from agent.placement.ledger import Grant, Ledger
from agent.placement.pools import Pools
from agent.policy.request import Request
from agent.workload import Container


def create(pools: Pools, ledger: Ledger, container: Container, request: Request, now: float) -> Grant:
    """As `lifecycle.create`, but raises NoRoom if the container would fit without the other pods."""
    try:
        return lifecycle.create(pools, ledger, container, request, now)
    except Refusal as refusal:
        alone = Ledger()
        for grant in ledger.grants.of_pod(container.pod.uid):
            alone.grants.put(grant.id, grant)
        try:
            lifecycle.create(pools, alone, container, request, now)
        except Refusal:
            raise refusal from None
        raise NoRoom(*refusal.args) from None
