"""Examples of CPU requests and huge pages that have to fit."""

from tests.harm.example import BARE, guaranteed, pod, total, with_pages
from tests.harm.kernel_files import ALL_CPUS
from tests.harm.manifests import GVISOR, Resources
from tests.harm.node import Kind
from tests.harm.relay import AWAY, DISCARDED, LATE


def test_the_reserved_pool_is_widened_for_a_pods_request(on):
    node = on()
    node.add(pod(pod_level=total(4000), more={"settings": {"cpus": "reserved"}}, a=Resources(250)))
    assert (node["a"].cpus, node.reasons) == (ALL_CPUS, ["group_widened"])


def test_a_pods_own_request_does_not_keep_its_container_from_being_pinned(on):
    node = on()
    node.add(pod("web", app=Resources(11_500)))
    node.add(pod(pod_level=total(2500), bare=BARE, own=guaranteed(2000)))
    assert node.pinned == {"bare": 0, "own": 2}


def test_the_request_of_a_container_that_has_opted_out_of_its_pod_cpus_counts(on):
    node = on()
    node.add(pod(pod_level=total(4000), bare=BARE, app=Resources(2000)))
    node.configure(pin="opt-in")
    node.crash("app")
    node.retry()
    node.add(pod("web", app=Resources(9000)))
    assert node.reasons == ["pod_quota_kept", "requests_do_not_fit"]


def test_a_restart_onto_other_cpus_must_leave_room_for_the_requests(on):
    node = on()
    node.add(pod(app=guaranteed(2000)))
    node.add(pod("web", app=Resources(11_500)))
    node.configure(reserved=node["app"].cpus | {0, 1})
    node.crash("app")
    node.retry()
    assert (node.pinned, node.reasons) == ({}, ["refusal_loop"])


def test_a_burstable_pods_request_is_read_exactly_after_a_resize(on):
    node = on()
    node.add(pod(pod_level=Resources(5000, 6000), a=BARE))
    node.resize(pod(pod_level=Resources(2500, 3500), a=BARE))
    node.add(pod("web", app=Resources(11_500)))
    assert node.reasons == []
    node.lose_checkpoint()
    assert node.reasons == []


def test_a_container_that_has_never_run_does_not_restart_onto_cpus_that_others_request(on):
    node = on()
    node.add(pod(app=guaranteed(3000)), LATE)
    node.add(pod("web", app=Resources(11_000)))
    node.take_offline(15)
    node.retry()
    assert (node.pinned, node.reasons) == ({}, ["refusal_loop"])


def test_a_restart_that_has_failed_once_still_gets_its_former_cpus(on):
    node = on()
    node.add(pod(app=guaranteed(3000)))
    before = node["app"].cpus
    node.crash("app")
    node.add(pod("web", app=Resources(11_000)))
    node.take_offline(15)
    node.retry(LATE)
    node.retry()
    assert (node["app"].cpus, node.reasons) == (before, ["requests_do_not_fit"])


def test_a_pool_that_is_too_small_grows_even_if_the_reply_to_a_stop_is_discarded(on):
    node = on(Kind(shared_by="updates"))
    node.add(pod(app=guaranteed(12_000)))
    node.add(pod("web", app=Resources(2000)))
    node.take_offline(15)
    node.crash("app", DISCARDED)
    assert node.reasons == []


def test_huge_pages_count_for_a_container_that_a_resize_pins(on):
    node = on()
    node.add(with_pages(pod("db", app=guaranteed(2000)), 4))
    node.add(with_pages(pod(app=guaranteed(500)), 4))
    node.resize(with_pages(pod(app=guaranteed(2000)), 4))
    assert node["app"].mems == {1}


def test_a_virtual_pod_is_not_short_of_memory_while_another_of_its_nodes_has_enough(on):
    node, more = on(), {"handler": GVISOR, "settings": {"numa": "single-numa-node"}}
    node.add(pod(more=more, a=guaranteed(5000), b=guaranteed(5000)))
    node.fill_memory(0)
    assert "memory_short" not in node.reasons


def test_a_released_container_counts_with_the_size_that_its_cpus_could_not_follow(on):
    node = on()
    node.add(pod("large", app=guaranteed(8000)))
    node.add(pod(app=guaranteed(2000)))
    node.take_offline(14, 15)
    node.resize(pod(app=guaranteed(6000)), AWAY)
    assert node.reasons == ["resize_not_followed"]
    node.release("app")
    assert node.reasons == ["needs_restart", "requests_do_not_fit"]
