"""What pods request on which CPUs, by their manifests."""

import math

from tests.harm.manifests import GUARANTEED, INIT


def misfits(now, pods):
    """Each set of CPUs that is too small for these pods' requests on it, with the sum and those pods."""
    requests = [(cpus, amount, pod) for pod in pods for cpus, amount in _requests(now, pod) if amount]
    sets = set()
    for cpus in {cpus for cpus, _, _ in requests}:
        sets |= {cpus, *(cpus | other for other in sets)} if cpus & now.shared or len(sets) < 64 else {cpus}
    found = []
    for cpus in sorted(sets, key=len):
        confined = [(amount, pod) for own, amount, pod in requests if own <= cpus]
        requested = sum(amount for amount, _ in confined)
        if requested > 1000 * len(cpus) and not any(smaller <= cpus for smaller, _, _ in found):
            found.append((cpus, requested, [pod for _, pod in confined]))
    return found


def _shows_pod_level(pod):
    """To a runtime, a Burstable pod's own request looks like an init container's, unless one is bare."""
    manifest = pod.manifest
    has_bare = any(not any(manifest.container(name).resources) for name in pod.running)
    return manifest.pod_level and (manifest.qos == GUARANTEED or (has_bare and manifest.pod_level.limit))


def _requests(now, pod):
    """What a pod requests beyond its containers is for those that can use more than they request."""
    workloads = now.of(pod)
    for each in workloads:
        yield each.cpus, min(size.request for size in each.sizes)
    is_starting = any(pod.manifest.container(it.name).role == INIT for it in workloads)
    # Its pod CPUs grow with its next container. Until then, an init container may restart on its own CPUs.
    awaits_init = any(it.role == INIT and it.name not in pod.completed for it in pod.manifest.containers)
    is_starting |= bool(now.own_cpus(pod) and (pod.failures or awaits_init))
    if _shows_pod_level(pod) and not is_starting:
        rest = min(it.total.request - sum(c.resources.request for c in it.lasting) for it in pod.versions)
        room = {each.cpus: 0 for each in workloads}
        for each in workloads:
            room[each.cpus] += min((size.limit or math.inf) - size.request for size in each.sizes)
        takers = [cpus for cpus, amount in room.items() if amount]
        yield frozenset().union(*takers), min(rest, sum(room.values()))


def most_requested(workloads):
    """The most that the agent may count for these. A pod's own request may count for any container."""
    total = 0
    for pod in {each.pod.name: each.pod for each in workloads}.values():
        sizes = [each.sizes for each in workloads if each.pod is pod]
        if pod.manifest.pod_level:
            seeming = sum(max(size.limit or size.request for size in of_one) for of_one in sizes)
            total += min(seeming, max(it.total.limit or it.total.request for it in pod.versions))
        else:
            total += sum(max(size.request for size in of_one) for of_one in sizes)
    return total
