"""Named pools in the topology object and in the PodResources API."""

from pathlib import Path

import anyio
import yaml

from agent.cluster import overlay
from agent.cluster.timers import PublishTrigger
from agent.gen.rpc import v1 as kubelet
from tests.cluster.control_plane import amounts, attributes
from tests.cluster.test_decisions import ON, cluster, content, inventory_of  # noqa: F401

# ruff: noqa: F811

POOLS = "[cpu_pools.batch]\nmax = 6\n[cpu_pools.media]\ncpus = '2-7'\n"
JOIN = {"cpu-pool.bayplan": "batch"}


def test_only_a_pools_surplus_is_available_and_it_can_be_pinned(cluster, host):
    host.configure(POOLS)
    cluster.run("small", 2, "burstable", JOIN)
    large = cluster.run("large", 4, "burstable", JOIN)
    assert amounts(content(cluster), column="allocatable") == [0, 8]
    assert amounts(content(cluster)) == [0, 1]
    cluster.delete(large)
    assert amounts(content(cluster)) == [0, 5]
    cluster.refusal("too-large", 6)
    cluster.run("fits", 5)
    assert amounts(content(cluster)) == [0, 0]


def undeclared(value, schema):
    """The keys that the API server would drop, and those that it would miss."""
    if isinstance(value, list):
        return [key for each in value for key in undeclared(each, schema["items"])]
    if not isinstance(value, dict):
        return []
    known = schema["properties"]
    found = [*(value.keys() - known.keys()), *(set(schema["required"]) - value.keys())]
    return found + [
        key for name in value.keys() & known.keys() for key in undeclared(value[name], known[name])
    ]


def test_each_pool_is_a_zone_that_the_scheduler_does_not_read(cluster, host):
    host.configure(POOLS)
    cluster.run("job", 1.5, "burstable", JOIN)
    published = content(cluster)
    zones = [zone for zone in published["zones"] if zone["type"] != "Node"]
    assert {zone["name"]: attributes(zone) for zone in zones} == {
        "pool-batch": {"cpus": "8-9", "requested": "1500m", "min": "0", "max": "6"},
        "pool-media": {"cpus": "2-7", "requested": "0", "min": "6", "max": "6"},
    }
    assert not any("resources" in zone for zone in zones)
    definition = yaml.safe_load((Path(__file__).parents[2] / "deploy/topology-crd.yaml").read_text())
    assert undeclared(published, definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]) == []


def test_a_fixed_pools_cpus_are_not_allocatable(cluster, host):
    host.configure(POOLS)
    cluster.run("job", 2, "burstable", JOIN)
    answer = kubelet.Allocatable()
    overlay.on_allocatable(answer, inventory_of(cluster.runtime))
    assert list(answer.cpus) == list(range(8, 16))


def test_a_pool_that_changes_without_an_event_is_published(cluster, host):
    host.configure(f"{ON}\n[cpu_pools.batch]\nmin = 2")
    cluster.runtime.handlers.catch_up()
    trigger = PublishTrigger(cluster.runtime.engine.view)
    anyio.run(trigger.work)
    assert not trigger.needed() and sum(amounts(content(cluster))) == 12
    host.configure(f"{ON}\n[cpu_pools.batch]\nmin = 4")
    cluster.runtime.handlers.catch_up()
    assert trigger.needed() and sum(amounts(content(cluster))) == 10
