"""The extended resources: how many devices each has, and who runs without those that it requests."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.environment import Environment
from agent.errors import Refusal
from agent.hooks import resource_requests
from agent.placement import device_selection, records
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant, RestartClaim, container_key
from agent.plugins.manager import PluginManager
from agent.policy import device_pools, resources
from agent.policy.request import PoolDevice
from agent.policy.values import listed
from agent.problem import Problem, Reason


class Count(NamedTuple):
    name: str
    free: int  # the healthy devices that no container holds
    requested: int  # those that containers hold through their requests, which the scheduler counts too
    kept: list[tuple[RestartClaim, int]]  # of the free ones, those that a stopped container had unrequested


def counts(environment: Environment, ledger: Ledger, plugins: PluginManager) -> list[Count]:
    """Empty if requests would go unseen. A plugin that has failed its last check has no pools."""
    if not (resources.are_offered(environment.config) and _sees_requests(environment, ledger)):
        return []
    holders = [grant for grant in ledger.grants.all_placed() if grant.placement.devices]
    met = [_met(each, environment.resource_requests(each.uid, each.name)) for each in holders]
    claims = [claim for claim in ledger.claims.rows.values() if claim.devices]
    asked = [_asked(environment.resource_requests(each.uid, each.name)).by_name for each in claims]
    held, found = device_selection.held(ledger), []
    for name, members in _pools(environment, ledger, plugins):
        free = {each.device.path for each in members if each.key not in held}
        beyond = [
            (claim, len(free.intersection(claim.devices)) - requested.get(name, 0))
            for claim, requested in zip(claims, asked, strict=True)
        ]
        kept = [(claim, number) for claim, number in beyond if number > 0]
        found.append(Count(name, len(free), sum(each.get(name, 0) for each in met), kept))
    return [each for each in found if resources.is_valid(each.name)]


def problems(environment: Environment, ledger: Ledger) -> Iterator[Problem]:
    """The publisher knows of requests that the agent could not see at the container's creation."""
    for uid, pod in environment.published_requests().items():
        for name, amounts in pod.items():
            grant = ledger.grants.by_container_key.get(container_key(uid, name))
            if not (grant and amounts) or _met(grant, amounts):
                continue
            if not any(
                each.reason in (Reason.NEEDS_RESTART, Reason.SETTINGS_REFUSED) for each in grant.unmet
            ):
                message = f"it started without {listed(amounts, 'and')}, which this node did not offer"
                remedy = "let the scheduler choose its node, or give this node that pool and restart it"
                yield Problem(Reason.SETTING_SKIPPED, message, remedy, grant.label, grant.since)


def _sees_requests(environment: Environment, ledger: Ledger) -> bool:
    """The kubelet writes its files with its first pod, so an empty node shows nothing against it."""
    running = {
        each.uid for each in ledger.grants.rows.values() if each.phase == STARTED and not each.standalone
    }
    return not running or not running.isdisjoint(resource_requests.recorded_pods(environment.kubelet_files()))


def _pools(
    environment: Environment, ledger: Ledger, plugins: PluginManager
) -> Iterator[tuple[str, list[PoolDevice]]]:
    """Each with the devices that can be given out, unless they are held."""
    for name, pool in environment.config.device_pools.items():
        members = device_pools.members_of(pool.devices, environment.device, environment.locator)
        yield resources.of_device_pool(name), list(members)
    for plugin in environment.config.plugins:
        if not os.path.exists(plugins.path(plugin)):
            continue
        leased = {
            name for each in ledger.leases.rows.values() if each.plugin == plugin for name in each.devices
        }
        pools: dict[str, list[PoolDevice]] = {}
        for name, item in plugins.devices_of(plugin).items():
            usable = pools.setdefault(item.pool, [])
            if not item.fault and name not in leased:
                usable.append(records.plugin_device(plugin, name))
        yield from ((resources.of_plugin(plugin, pool), usable) for pool, usable in pools.items())


def _asked(amounts: Mapping[str, str]) -> resources.Asked:
    with contextlib.suppress(Refusal):  # such a request gets no device
        return resources.parse(amounts)
    return resources.Asked()


def _met(grant: Grant, amounts: Mapping[str, str]) -> dict[str, int]:
    """Its requests, if it has enough devices for all of them. Else nothing."""
    asked, sources = _asked(amounts), [each.plugin for each in grant.placement.devices]
    wanted = {"": asked.device_pools, **asked.plugins}
    has_enough = all(sources.count(source) >= sum(pools.values()) for source, pools in wanted.items())
    return asked.by_name if has_enough else {}
