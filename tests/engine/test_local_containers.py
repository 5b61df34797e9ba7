"""`locality` through the engine. Node 0 has the shared CPUs 2-7, and node 1 has 8-15."""

import json
from pathlib import Path

import pytest

from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from agent.topology import cpulist
from tests.engine.test_named_pools import KINDS, reasons
from tests.fakes.cluster import cpus, mems
from tests.fakes.machines import CPU, put
from tests.fakes.runtime import Refused

NODE_0, NODE_1 = set(range(2, 8)), set(range(8, 16))
LOCAL = {"locality.bayplan": "numa-node"}
DEFAULT = '[profiles.default]\nlocality = "numa-node"\nmatch = {}\n'


def local(node, name, cpu, qos="burstable"):
    return node.run(name, cpu, qos, LOCAL)


def test_local_containers_are_balanced_by_their_requests_and_their_memory_is_free(tunable):
    node = tunable()
    started = [local(node, f"p{place}", cpu) for place, cpu in enumerate((4, 1, 1, 0.5, 1))]
    assert [cpus(each) for each in started] == [NODE_1, NODE_0, NODE_0, NODE_0, NODE_0]
    assert cpus(local(node, "next", 1)) == NODE_1 and {mems(each) for each in started} == {""}


def test_containers_without_requests_are_spread_too(tunable):
    node = tunable()
    found = [cpus(local(node, f"p{place}", 0, "besteffort")) for place in range(14)]
    assert (found.count(NODE_0), found.count(NODE_1)) == (6, 8)


def test_a_pod_stays_together_and_beside_its_pinned_cpus(tunable):
    node = tunable()
    pod = node.run_pod("two", "burstable", LOCAL)
    assert cpus(node.run(pod, 3)) == cpus(node.run(pod, 3, name="second")) == NODE_1
    pod = node.run_pod("pinned", annotations=LOCAL)
    main = node.run(pod, 2)
    assert len(cpus(main)) == 2 and cpus(node.run(pod, 0.5, name="sidecar")) == NODE_0 - cpus(main)


@KINDS
def test_the_newest_are_widened_before_a_pin_starves_them_and_narrowed_afterwards(
    tunable, version, shared_by
):
    node = tunable(f'[cpu]\nshared_by = "{shared_by}"', version=version)
    runs_on = node.kernel.runs_on
    far, old, new = local(node, "far", 5), local(node, "old", 1.5), local(node, "new", 1.5, "guaranteed")
    pinned = node.create(node.describe(node.run_pod("pinned"), cpu=4))
    rest = NODE_0 - cpus(pinned)
    assert (runs_on(far), runs_on(old), runs_on(new)) == (NODE_1, rest, rest | NODE_1)
    assert far.id not in node.updated
    (problem,) = node.runtime.problems()
    assert problem.startswith("default/new/main: it runs on the whole shared pool, since NUMA node 0")
    last = node.run("last", 2)
    assert cpus(last) == rest and runs_on(old) == runs_on(new) == NODE_1
    node.delete(last)
    node.delete(node.start(pinned))
    assert runs_on(old) == runs_on(new) == NODE_0 and not reasons(node)


def test_a_local_container_is_never_refused_and_follows_its_own_resize(tunable):
    node = tunable()
    large = local(node, "large", 9)
    assert cpus(large) == NODE_0 | NODE_1 and reasons(node) == ["group_widened"]
    node.update(large, cpu=7)
    assert cpus(large) == NODE_1 and not reasons(node)
    node.update(large, cpu=8.5)
    assert cpus(large) == NODE_0 | NODE_1


def test_a_strict_one_does_not_start_or_grow_beyond_its_unit(tunable):
    node = tunable()
    strict = LOCAL | {"strict.bayplan": "on"}
    assert "locality.bayplan has no room" in node.refusal("large", 9, "burstable", strict)
    fits = node.run("fits", 7, "burstable", strict)
    with pytest.raises(Refused, match="has no room"):
        node.update(fits, cpu=9)
    assert cpus(fits) == NODE_1


def test_one_that_started_without_the_agent_gets_a_unit_with_room(tunable):
    node = tunable()
    assert cpus(local(node, "large", 7.5)) == NODE_1
    found = node.plant("started", 1, "burstable", LOCAL, cpus="2-15")
    node.synchronize()
    assert cpus(found) == NODE_0 and not reasons(node)


def test_after_a_lost_checkpoint_nobody_waits_for_a_unit_that_is_reserved(tunable):
    node = tunable('[cpu]\nreserved = "0-7"\n' + DEFAULT.replace("numa-node", "socket"))
    node.plant("started", 1, "burstable", cpus="0-15")
    node.runtime.lose_checkpoint()
    node.synchronize()
    assert not reasons(node)


def test_pod_scope_goes_first_and_wins_over_locality(tunable):
    node = tunable()
    near = local(node, "near", 5)
    assert cpus(near) == NODE_1
    pod = node.run_pod("scoped", annotations=LOCAL | {"numa-scope.bayplan": "pod"}, total=7.5)
    scoped = node.run(pod, 7.5)
    assert (cpus(scoped), mems(scoped), cpus(near)) == (NODE_1, "1", NODE_0 | NODE_1)


def test_a_named_pool_takes_cpus_from_a_unit(tunable):
    node = tunable("[cpu_pools.batch]\n" + DEFAULT)
    near = node.run("near", 3, "burstable")
    job = node.run("job", 6, "burstable", {"cpu-pool.bayplan": "batch"})
    assert cpus(job) < NODE_1 and node.kernel.runs_on(near) == (NODE_0 | NODE_1) - cpus(job)
    node.delete(job)
    assert node.kernel.runs_on(near) == NODE_1


@KINDS
def test_a_lost_checkpoint_moves_nobody(tunable, version, shared_by):
    node = tunable(f'[cpu]\nshared_by = "{shared_by}"', version=version)
    gone = local(node, "gone", 5)
    for name in "old", "new":
        local(node, name, 1.5)
    node.run("pinned", 4)
    node.delete(gone)
    before = {key: node.kernel.runs_on(each) for key, each in node.containers.items()}
    node.runtime.lose_checkpoint()
    node.synchronize()
    assert {key: node.kernel.runs_on(each) for key, each in node.containers.items()} == before
    assert not node.updated and reasons(node) == ["group_widened"]


def test_a_unit_gains_the_cpus_that_come_online(tunable):
    node = tunable()
    root = node.runtime.host.root
    put(root, f"{CPU}/online", "0-14")
    near = local(node, "near", 1)
    assert cpus(near) == NODE_1 - {15}
    put(root, f"{CPU}/online", "0-15")
    node.update(near)
    assert cpus(near) == NODE_1


def test_as_a_default_it_blocks_no_start_without_the_agent(tunable):
    node = tunable(DEFAULT + '[profiles.later]\ncpus = "exclusive"\nmatch = {}')
    fallback = Fallback([str(node.runtime.host.run)], print)
    for given in {}, LOCAL, {"unlimited-burstable.resource-policy.nri.io/pod": "package"}:
        pod = node.run_pod("web", "burstable", given, quietly=True)
        event = nri.Event(pod=pod, container=node.describe(pod, cpu=1))
        assert fallback.answer(protocol.CREATE, event.SerializeToString())[0] == protocol.OK
    found = node.plant("started", 1, "burstable", cpus="2-15")
    node.synchronize()
    assert cpus(found) == NODE_1


def test_the_file_follows_unless_locality_is_a_default(tunable):
    node = tunable(DEFAULT)
    assert not node.adjustments[node.run("web", 5, "burstable").id].mounts
    near = local(node, "near", 3)
    file = Path(node.adjustments[near.id].mounts[0].source, "placement.json")
    for request, expected in (3, NODE_0), (7, NODE_0 | NODE_1):
        node.update(near, cpu=request)
        told = json.loads(file.read_text())
        assert (told["locality"], cpulist.parse(told["shared_cpus"])) == ("numa-node", cpulist.of(expected))
    node.delete(near)
    assert not file.parent.exists()
