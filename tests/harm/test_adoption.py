"""Examples of containers that are adopted after the checkpoint has been lost."""

import pytest

from tests.harm.example import BARE, CRIO, guaranteed, pod, total, with_pages
from tests.harm.manifests import GIB, GVISOR, Resources
from tests.harm.relay import AWAY, DISCARDED, SILENT


@pytest.mark.parametrize(
    "manifest",
    [pod(pod_level=total(2000), app=Resources(500)), pod(more={"handler": GVISOR}, app=guaranteed(2000))],
    ids=["pod CPUs", "virtual"],
)
def test_a_pinned_container_with_a_quota_is_adopted_as_it_is(on, manifest):
    node = on()
    node.add(manifest)
    before = node["app"]
    node.configure(pin="opt-in")
    node.lose_checkpoint()
    assert (node["app"], len(before.own_cpus), len(before.mems)) == (before, 2, 1)


@pytest.mark.parametrize("millicpus", [1000, 2000, 5000])
@pytest.mark.parametrize(
    "containers",
    [
        {"a": BARE},
        {"a": BARE, "b": BARE},
        {"a": BARE, "b": guaranteed(250)},
        {"a": BARE, "b": Resources(250)},
    ],
    ids=["alone", "bare", "guaranteed", "with a request"],
)
def test_pod_cpus_are_adopted_in_the_middle_of_a_resize(on, containers, millicpus):
    node = on()
    node.add(pod(pod_level=total(3000), **containers))
    node.resize(pod(pod_level=total(millicpus), **containers), SILENT)
    node.lose_checkpoint()
    node.retry()
    assert node.pinned == dict.fromkeys(containers, millicpus // 1000)


@pytest.mark.parametrize("cpus", [2, 4, 8])
def test_pod_cpus_are_told_from_a_containers_own_in_the_middle_of_a_resize(on, cpus):
    node = on()
    node.add(pod(pod_level=total(5000), own=guaranteed(1000), bare=BARE))
    node.resize(pod(pod_level=total(1000 * cpus), own=guaranteed(1000), bare=BARE), SILENT)
    node.lose_checkpoint()
    node.retry()
    assert node.pinned == {"own": 1, "bare": cpus - 1}


def test_pod_cpus_are_adopted_where_no_size_shows_pod_level_resources(on):
    node = on()
    node.add(pod(pod_level=total(4000), bare=BARE, small=guaranteed(250)))
    node.crash("bare")
    node.lose_checkpoint()
    assert node.pinned == {"small": 4}


def test_a_shared_virtual_pod_does_not_make_pod_cpus_look_shared(on):
    node = on()
    node.add(pod("sandboxed", more={"handler": GVISOR}, app=Resources(500, 1000)))
    node.add(pod(pod_level=total(4000), bare=BARE, small=guaranteed(250)))
    node.crash("bare")
    node.lose_checkpoint()
    assert node.pinned == {"small": 4}


def test_huge_pages_count_for_a_container_that_was_pinned_under_an_earlier_cpu_pin(on):
    node = on()
    node.add(with_pages(pod("db", app=guaranteed(2000)), 4))
    node.configure(pin="opt-in")
    node.lose_checkpoint()
    node.add(with_pages(pod(more={"settings": {"cpus": "exclusive"}}, app=guaranteed(2000)), 4))
    assert node["app"].mems == {1}


def test_bound_memory_is_watched_whichever_container_may_use_the_huge_pages(on):
    node, scope = on(), {"settings": {"numa": "single-numa-node"}}
    node.add(with_pages(pod(more=scope, a=guaranteed(2000), b=guaranteed(500)), 2), AWAY)
    node.resize(with_pages(pod(more=scope, a=guaranteed(2000), b=guaranteed(2000)), 2))
    node.lose_checkpoint()
    (bound_to,) = node["b"].mems
    node.fill_memory(bound_to)
    assert node.reasons == ["memory_short", "needs_restart"]


def test_a_shared_container_stays_on_its_pods_nodes_although_it_could_be_pinned(on):
    node, scope = on(), {"settings": {"numa": "single-numa-node", "numa-scope": "pod"}}
    node.add(pod(more=scope, app=guaranteed(2000)), AWAY)
    node.resize(pod(more=scope, app=guaranteed(2000, 2 * GIB)))
    before = node["app"]
    node.lose_checkpoint()
    assert (node["app"], len(before.mems)) == (before, 1)


def test_memory_that_no_grant_accounts_for_is_not_left_bound(on):
    node = on(CRIO)
    node.add(pod(app=guaranteed(100)))
    node.resize(pod(app=guaranteed(1000)), DISCARDED)
    node.lose_checkpoint()
    assert node["app"].mems == {0, 1}


def test_the_container_with_bound_memory_holds_the_pod_cpus_again(on):
    node = on(CRIO)
    node.add(with_pages(pod(pod_level=total(2000), bound=Resources(250), unbound=guaranteed(2000)), 2))
    before = node["bound"], node["unbound"]
    node.lose_checkpoint()
    assert ((node["bound"], node["unbound"]), len(before[0].mems)) == (before, 1)


def test_a_shared_container_as_large_as_its_pods_nodes_is_not_taken_for_a_pinned_one(on):
    node, scope = on(), {"settings": {"numa-scope": "pod"}}
    node.add(pod(more=scope, app=guaranteed(6000)))
    node.release("app")
    node.resize(pod(more=scope, app=guaranteed(6000, 2 * GIB)))
    before = node["app"]
    node.lose_checkpoint()
    assert (node["app"], len(before.cpus), before.quota) == (before, 6, 6000)


def test_a_container_that_lacks_its_pod_cpus_stays_on_its_pods_nodes(on):
    node, scope = on(), {"settings": {"numa-scope": "pod"}}
    node.add(pod(pod_level=total(2000), more=scope, app=Resources(1000)))
    node.release("app")
    node.resize(pod(pod_level=total(2000), more=scope, app=Resources(500)))
    before = node["app"]
    node.lose_checkpoint()
    assert (node["app"].cpus, before.cpus < node.shared) == (before.cpus, True)


def test_a_shared_container_stays_on_its_pods_nodes_although_its_memory_is_widened(on):
    node, scope = on(), {"settings": {"numa-scope": "pod"}}
    node.add(pod(more=scope, app=guaranteed(1000)))
    node.release("app")
    node.resize(pod(more=scope, app=guaranteed(1000, 2 * GIB)))
    node.fill_memory(*node["app"].mems)
    before = node["app"]
    node.lose_checkpoint()
    assert (node["app"], before.cpus < node.shared, before.mems) == (before, True, {0, 1})


def test_a_sidecar_is_not_moved_onto_the_cpus_of_a_container_whose_resize_is_refused(on):
    node = on()
    node.add(pod(sidecar=guaranteed(500), app=guaranteed(2000)))
    node.resize(pod(sidecar=guaranteed(500), app=guaranteed(1500)), SILENT)
    node.lose_checkpoint()
    assert node.pinned == {"sidecar": 0, "app": 2}


def test_pod_cpus_are_adopted_although_they_have_been_reserved_since(on):
    node = on()
    node.add(pod(pod_level=total(1000), small=guaranteed(250), bare=BARE))
    node.crash("bare")
    node.configure(reserved=node["small"].cpus | {0, 1})
    node.lose_checkpoint()
    assert node.pinned == {"small": 1}


def test_a_container_that_is_off_its_pod_cpus_stays_there_although_their_holder_looks_no_surer(on):
    node, containers = on(), {"more": {"settings": {"bind-memory": "off"}}, "a": Resources(1000), "b": BARE}
    node.add(pod(pod_level=total(2000), **containers))
    node.resize(pod(pod_level=total(3000), **containers), AWAY)
    node.release("a")
    node.resize(pod(pod_level=guaranteed(3000, 5 * GIB), **containers))
    assert node.pinned == {"a": 0, "b": 2}
    node.lose_checkpoint()
    assert node.pinned == {"a": 0, "b": 2}


def test_a_pod_that_is_adopted_during_a_resize_keeps_its_limit(on):
    node, containers = on(), {"bare": BARE, "small": guaranteed(250)}
    node.add(pod(pod_level=total(2500), **containers))
    node.add(pod("large", app=guaranteed(11000)))
    node.resize(pod(pod_level=total(3000), **containers))
    assert "refusal_loop" in node.reasons
    node.lose_checkpoint()
    node.resize(pod("large", app=guaranteed(2000)))
    node.retry()
    assert node.pinned == {"bare": 3, "small": 3}
