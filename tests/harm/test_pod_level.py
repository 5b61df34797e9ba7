"""Examples of pods with pod-level resources."""

import pytest

from tests.harm.example import BARE, guaranteed, pod, total
from tests.harm.manifests import KATA, Resources
from tests.harm.node import Kind
from tests.harm.relay import AWAY, DISCARDED, SILENT


@pytest.mark.parametrize("resources", [BARE, Resources(500)], ids=["bare", "with a request"])
def test_pod_cpus_come_and_go_with_a_whole_total(on, resources):
    node = on()
    node.add(pod(pod_level=total(2500), a=resources, b=resources))
    for millicpus, cpus in (2000, 2), (2500, 0), (4000, 4), (3500, 0), (3000, 3):
        node.resize(pod(pod_level=total(millicpus), a=resources, b=resources))
        assert (node.pinned, node.reasons) == ({"a": cpus, "b": cpus}, [])


def test_overhead_is_no_part_of_the_pod_cpus(on):
    node, kata = on(), {"handler": KATA, "overhead": 250}
    node.add(pod(pod_level=total(2000), more=kata, a=BARE, b=BARE))
    node.configure()
    assert node.pinned["a"] == 2
    node.resize(pod(pod_level=total(4000), more=kata, a=BARE, b=BARE))
    assert node.pinned["a"] == 4


def test_a_pod_that_has_shrunk_is_still_known_to_have_pod_level_resources(on):
    node = on()
    node.add(pod(pod_level=total(4000), a=BARE, b=BARE))
    node.resize(pod(pod_level=total(1000), a=BARE, b=BARE))
    node.crash("a")
    node.crash("b")
    node.retry()
    assert node["a"].cpus == node["b"].cpus


def test_a_container_with_only_a_request_is_listed_while_it_is_off_its_pod_cpus(on):
    node = on()
    node.add(pod(pod_level=total(4000), a=Resources(1000)), AWAY)
    assert (node.pinned, node.reasons) == ({"a": 0}, ["pod_cpus_missing"])
    node.crash("a")
    node.retry()
    assert (node.pinned, node.reasons) == ({"a": 4}, [])
    node.release("a")
    assert (node.pinned, node.reasons) == ({"a": 0}, ["pod_cpus_missing"])


def test_a_container_that_is_resized_to_whole_cpus_is_listed_until_it_has_its_own(on):
    node = on()
    node.add(pod(pod_level=total(4000), a=BARE, b=guaranteed(500)))
    node.resize(pod(pod_level=total(4000), a=BARE, b=guaranteed(1000)))
    assert node.reasons == ["needs_restart"]
    node.crash("b")
    node.retry()
    assert (node.pinned, node.reasons) == ({"a": 3, "b": 1}, [])


def test_the_request_of_a_container_that_is_kept_shared_is_not_pinned_for_the_others(on):
    node = on()
    node.add(pod(pod_level=total(3000), own=guaranteed(1000), bare=BARE))
    node.release("own")
    node.crash("bare")
    node.retry()
    assert node.pinned == {"own": 0, "bare": 2}


def test_a_container_keeps_its_own_cpus_if_the_pod_cpus_cannot_grow_for_it(on):
    node = on()
    node.add(pod(pod_level=total(3000), own=guaranteed(2000), bare=BARE))
    node.add(pod("web", app=Resources(11_000)))
    node.take_offline(15)
    before = node["own"].cpus
    node.resize(pod(pod_level=total(3000), own=guaranteed(3000), bare=BARE))
    assert (node["own"].cpus, node.reasons) == (before, ["refusal_loop", "requests_do_not_fit"])


def test_the_pod_keeps_its_quota_until_a_shared_container_has_its_smaller_one(on):
    node = on()
    node.add(pod(pod_level=total(2500), bare=BARE, own=guaranteed(1000)))
    node.resize(pod(pod_level=total(1000), bare=BARE, own=guaranteed(1000)), DISCARDED)
    assert node["bare"].pod_quota == 2500


def test_pod_cpus_follow_a_total_that_the_restart_of_another_container_shows(on):
    node = on(Kind(has_newer_kubelet=True))
    node.add(pod(pod_level=total(3000), bare=BARE, own=guaranteed(1000)))
    node.crash("own")
    node.resize(pod(pod_level=total(5000), bare=BARE, own=guaranteed(1000)))
    assert node.pinned == {"bare": 4, "own": 1}


def test_a_virtual_container_gets_the_pod_cpus_of_an_update_that_the_fallback_has_answered(on):
    node, kata = on(), {"handler": KATA}
    node.add(pod(pod_level=total(2500), more=kata, app=Resources(250)))
    node.configure(min_shared=14)
    node.resize(pod(pod_level=total(1000), more=kata, app=Resources(250)))
    node.configure(min_shared=1)
    node.resize(pod(pod_level=total(1000), more=kata, app=Resources(500)), SILENT)
    node.lose_checkpoint()
    assert node.pinned == {"app": 1}


def test_an_ordinary_pod_is_not_taken_for_one_when_a_container_grows_to_its_old_total(on):
    node = on(Kind(has_newer_kubelet=True))
    node.add(pod(a=guaranteed(1500), b=guaranteed(500), c=guaranteed(1000)))
    node.resize(pod(a=guaranteed(3000), b=guaranteed(500), c=guaranteed(1000)))
    assert node.pinned == {"a": 3, "b": 0, "c": 1}
