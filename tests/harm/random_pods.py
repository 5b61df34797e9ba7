"""Random manifests, and random resizes of them."""

from tests.harm.manifests import (
    APP,
    BEST_EFFORT,
    BURSTABLE,
    GIB,
    GUARANTEED,
    GVISOR,
    INIT,
    KATA,
    RUNC,
    SIDECAR,
    ContainerSpec,
    Manifest,
    Resources,
)

AMOUNTS = (100, 500, 900, 1000, 1000, 1500, 2000, 2000, 3000, 4000)
POD_AMOUNTS = (1000, 2000, 2500, 3000, 4000, 5000)
MEMORY = (GIB // 4, GIB, GIB, 3 * GIB)
LAYOUTS = (
    {"cpus": "exclusive"},
    {"cpus": "shared"},
    {"cpus": "reserved"},
    {"cores": "whole"},
    {"cores": "spread"},
    {"numa-spread": "all"},
    {"numa": "single-numa-node"},
    {"numa": "single-numa-node", "cpus": "exclusive"},
)
POOLS = "batch", "media"
LOCALITIES = "numa-node", "numa-node", "cache", "cache", "cache", "socket", "devices", "machine"
ROLES = ((APP,), (APP,), (APP, APP), (INIT, APP), (SIDECAR, APP), (SIDECAR, INIT, APP), (APP, APP, APP))


def manifest(chance, name):
    while not (drawn := _draw(chance, name)).is_valid:
        pass
    return drawn


def with_pool_or_locality(chance, drawn):
    """For a node with named pools. A pool need not be in its configuration now."""
    settings, draw = dict(drawn.settings), chance.random()
    if draw < 0.4:
        settings = {key: settings[key] for key in settings.keys() & {"numa-scope"}}
        settings["cpu-pool"] = chance.choice(POOLS)
        if chance.random() < 0.25:
            settings["cpus"] = "exclusive"
    elif draw < 0.8:
        settings["locality"] = chance.choice(LOCALITIES)
        if chance.random() < 0.4:
            settings = {"locality": settings["locality"], "cpus": "shared"}
    return drawn._replace(settings=settings)


def _draw(chance, name):
    qos = chance.choices((GUARANTEED, BURSTABLE, BEST_EFFORT), (12, 5, 1))[0]
    pod_level = None
    if qos != BEST_EFFORT and chance.random() < 0.35:
        pod_level = _resources(chance, qos, POD_AMOUNTS)._replace(memory=chance.choice((2 * GIB, 4 * GIB)))
    containers = [
        ContainerSpec(
            f"{role}{place}", _below_pod_level(chance) if pod_level else _resources(chance, qos), role
        )
        for place, role in enumerate(chance.choice(ROLES))
    ]
    if containers[-1].resources.memory and chance.random() < 0.2:
        containers[-1] = containers[-1]._replace(pages=chance.choice((2, 4)))
    handler = chance.choices((RUNC, GVISOR, KATA), (6, 1, 1))[0]
    overhead = 0 if handler == RUNC else chance.choice((0, 0, 250))
    settings = dict(chance.choice(LAYOUTS)) if chance.random() < 0.3 else {}
    if qos == GUARANTEED and chance.random() < 0.25:
        settings["numa-scope"] = "pod"
    return Manifest(name, tuple(containers), pod_level, handler, overhead, settings)


def _resources(chance, qos, amounts=AMOUNTS):
    request, memory = chance.choice(amounts), chance.choice(MEMORY)
    if qos == GUARANTEED:
        return Resources(request, request, memory)
    if qos == BURSTABLE:
        return Resources(request, chance.choice((0, request + 1000)), chance.choice((0, memory)))
    return Resources()


def _below_pod_level(chance):
    """Bare, with only a request, with a limit above its request, or Guaranteed by itself."""
    amount = chance.choice((250, 1000, 1000, 2000))
    kinds = Resources(), Resources(amount), Resources(amount, amount + 1000), Resources(amount, amount, GIB)
    return chance.choices(kinds, (4, 2, 1, 3))[0]


def resized(chance, old):
    """None if the API server would not accept what was drawn."""
    if old.pod_level and chance.random() < 0.6:
        new = old._replace(pod_level=_other_amount(chance, old.pod_level, POD_AMOUNTS))
    else:
        container = chance.choice(old.lasting)
        new = old.with_resources(container.name, _other_amount(chance, container.resources, AMOUNTS))
    return new if new != old and new.is_valid and new.qos == old.qos else None


def _other_amount(chance, old, amounts):
    if old.memory and chance.random() < 0.2:
        return old._replace(memory=old.memory + GIB)
    if not old.request:
        return old
    request = chance.choice(amounts)
    return old._replace(request=request, limit=request + old.limit - old.request if old.limit else 0)
