"""The setting `strict`: a container of one CPU or more is refused rather than left without something."""

from agent.errors import Refusal
from agent.placement import pod_level
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy import skipped


def check(grant: Grant, before: Grant | None = None) -> None:
    """`before` is for a running container. While its CPU request stays, what it lacked already is let be."""
    request = grant.request
    if not request.strict or request.is_sidecar:
        return
    known = before.unmet if before and before.request.size.millicpus == request.size.millicpus else ()
    lacks = [each.sentence for each in grant.unmet if each not in known]
    has_grown = not before or request.size.millicpus > before.request.size.millicpus
    if grant.widened and has_grown:
        lacks.append(
            f"{skipped.named(request, ['locality'])} has no room for its request; "
            "request less, or move pods off this node"
        )
    if lacks:
        origin = skipped.named(request, ["strict"])
        raise Refusal(f"{origin} lets it run only with every setting, but {lacks[0]}")


def check_follower(pools: Pools, ledger: Ledger, grant: Grant) -> None:
    """For a new container. Its grant does not say what the pod CPUs lack, if another holds them."""
    if grant.placement.pod_cpus and (holder := pod_level.holder(ledger.grants.in_pod(grant.uid))):
        check(_on_pod_cpus(pools, grant, holder))


def check_pod_cpus(pools: Pools, ledger: Ledger, before: Grant, after: Grant) -> None:
    """For a holder that is to have more pod CPUs, and for all that would run on them."""
    check(after, before)
    for grant in ledger.grants.in_pod(after.uid):
        if grant.id != after.id and pod_level.can_share(grant.request):
            check(_on_pod_cpus(pools, grant, after), _on_pod_cpus(pools, grant, before))


def _on_pod_cpus(pools: Pools, grant: Grant, holder: Grant) -> Grant:
    lacks = pod_level.lacks_of_layout(pools, grant, holder) if holder.cpus else []
    return grant._replace(request=grant.request.lacking(*lacks))
