"""Adds to a request the devices that its CPUs should be next to, and the pools that it may pick from."""

from agent.errors import Refusal, quoted
from agent.policy import device_sites, devices, settings
from agent.policy.config import Config
from agent.policy.device_sites import Locator
from agent.policy.devices import Device, DeviceRequest, Lookup
from agent.policy.request import DevicePoolRequest, PoolDevice, Request
from agent.policy.settings import Setting
from agent.policy.values import listed
from agent.topology.costs import Link, Site
from agent.workload import Container, DeviceNode


def located(
    request: Request,
    container: Container,
    counts: Setting | None,
    config: Config,
    lookup: Lookup,
    locator: Locator,
) -> Request:
    if counts and (unknown := sorted(counts.value.keys() - config.device_pools.keys())):
        remedy = f"use {listed(config.device_pools)}" if config.device_pools else "add it to [device_pools]"
        raise Refusal(f"{counts.origin} names pool {quoted(unknown[0])}, which this node lacks; {remedy}")

    def members(pool: str) -> tuple[PoolDevice, ...]:
        return members_of(config.device_pools[pool].devices, lookup, locator)

    check_unpooled(request.devices, config, lookup, locator)
    picks = (
        tuple(DevicePoolRequest(pool, n, members(pool)) for pool, n in counts.value.items()) if counts else ()
    )
    is_placed = bool(picks) or (request.numa != "none" and (request.pinned or request.pod_scoped))
    if not (is_placed or request.is_local):
        return request
    pooled = [member for pick in picks for member in pick.members]
    sites = device_sites.of_container(request, container, pooled, lookup, locator)
    # The search for NICs is slow, and a profile may give every container on the node a locality.
    if container.pod.netns and (is_placed or request.locality == settings.DEVICES):
        sites = device_sites.with_nics(sites, request, container.pod.netns, locator)
    if not (sites or picks):
        return request
    names = [site.name for site in sites] + [member.site.name for member in pooled]
    links = (
        Link(tuple(name for name in names if devices.is_allowed(name, link.between)), link.cost)
        for link in config.device_links.values()
    )
    return request._replace(sites=sites, picks=picks, links=tuple(k for k in links if len(k.between) > 1))


def check_unpooled(given: tuple[Device, ...], config: Config, lookup: Lookup, locator: Locator) -> None:
    if not given:
        return
    for name, pool in config.device_pools.items():
        pooled = {member.device.number for member in members_of(pool.devices, lookup, locator)}
        for device in given:
            if device.number in pooled:
                raise Refusal(
                    f"device {device.path} belongs to pool {name}, whose devices are held exclusively; "
                    f"ask for device-pools.bayplan: {name}"
                )


def found_in(
    container: Container, config: Config, lookup: Lookup, locator: Locator
) -> tuple[DevicePoolRequest, ...]:
    """The pools' members that a running container has, whatever its annotations and permissions say now."""
    added = (device for device in container.devices if device.path in container.listed_devices)
    has = {device[1:] for device in (added if container.privileged else container.devices)}
    if not has:
        return ()
    picks = []
    for name, pool in config.device_pools.items():
        if members := tuple(m for m in members_of(pool.devices, lookup, locator) if m.device.number in has):
            picks.append(DevicePoolRequest(name, len(members), members))
    return tuple(picks)


def members_of(patterns: tuple[str, ...], lookup: Lookup, locator: Locator) -> tuple[PoolDevice, ...]:
    found = {}
    for path in (path for pattern in patterns for path in locator.paths(pattern)):
        try:
            device = devices.resolve(DeviceRequest(path, path), patterns, lookup)
        except Refusal:  # a folder, or a link that leads out of the pool
            continue
        if device.number not in found:
            found[device.number] = PoolDevice(device, locator.site(DeviceNode(*device[:4])) or Site(path))
    return tuple(found.values())
