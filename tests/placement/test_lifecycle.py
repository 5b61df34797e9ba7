import pytest

from agent.errors import Refusal
from agent.placement import adoption, lifecycle
from agent.placement.records import CREATED, STARTED
from agent.topology import cpulist
from tests.fakes.pure_node import PureNode, asking, cpus, mems, pod, size


@pytest.fixture
def rig():
    return PureNode()


def test_stopped_cpus_are_shared_at_once_but_wait_for_their_container(rig):
    first = rig.create(4, pod("a"))
    rig.stop(first)
    assert rig.shared == "0-15"
    assert not rig.create(4).cpus & first.cpus
    assert rig.create(4, pod("a")).placement == first.placement


def test_other_pods_take_waiting_cpus_only_if_they_must(rig):
    rig.stop(rig.create(4, pod("a")))
    rig.occupy("8-13")
    spread = rig.create(6)
    assert cpus(spread) == "4-7,14-15"
    rig.remove_pod(rig.pods[spread.uid])
    assert cpus(rig.ask(6, numa="single-numa-node")) == "0-5"
    assert cpus(rig.create(2, pod("a"))) in ("6-7", "14-15")


def test_removing_the_pod_ends_the_wait(rig):
    rig.create(4, pod("a"))
    rig.remove_pod(pod("a"))
    assert not rig.ledger.claims.rows
    assert cpus(rig.create(4)) == "0-3"


def test_claims_follow_a_pod_to_its_new_sandbox(rig):
    rig.stop(rig.create(4, pod("a")))
    lifecycle.run_pod(rig.ledger, pod("a")._replace(sandbox="new"))
    rig.remove_pod(pod("a"))
    assert cpus(rig.create(4)) == "4-7"


def test_a_replacement_inherits_and_late_events_cannot_touch_it(rig):
    old, new = rig.create(12, pod("a")), rig.create(12, pod("a"))
    assert new.cpus == old.cpus
    before = rig.snapshot()
    rig.stop(old)
    rig.stop(old._replace(id="unknown"))
    assert rig.snapshot() == before
    assert adoption.is_superseded(rig.ledger, rig.container(12, pod("a"))._replace(id=old.id))


def test_a_refused_replacement_leaves_the_old_grant(rig):
    rig.create(4, pod("a"))
    before = rig.snapshot()
    with pytest.raises(Refusal):
        rig.create(16, pod("a"))
    assert rig.snapshot() == before


def test_an_init_containers_cpus_go_to_the_next_container(rig):
    of = pod("a", total=size(4))
    init = rig.create(4, of, "init")
    rig.stop(init)
    assert rig.create(4, of).cpus == init.cpus


def test_a_crashed_container_keeps_its_cpus_from_its_sibling(rig):
    of = pod("a", total=size(4))
    first = rig.create(2, of, "first")
    rig.stop(first)
    assert not rig.create(2, of, "second").cpus & first.cpus
    assert rig.create(2, of, "first").cpus == first.cpus


def test_growing_keeps_and_shrinking_returns_the_newest(rig):
    low = rig.occupy("0-3")
    grant = rig.create(2)
    rig.remove_pod(rig.pods[low.uid])
    assert (cpus(grant), cpus(rig.resize(grant, 4)), cpus(rig.resize(grant, 6))) == ("4-5", "0-1,4-5", "0-5")
    shrunk = rig.resize(grant, 3)
    assert (cpus(shrunk), shrunk.needs_update) == ("0,4-5", True)
    assert cpus(rig.resize(grant, 4)) == "0-1,4-5"


def test_memory_follows_a_resize_across_nodes(rig):
    grant = rig.create(8)
    assert (mems(rig.resize(grant, 10)), mems(rig.resize(grant, 8))) == ("0-1", "0")
    assert mems(rig.resize(grant, 8, memory=20)) == "0-1"


def test_a_refused_resize_changes_nothing(rig):
    grant = rig.ask(6, numa="single-numa-node")
    before = rig.snapshot()
    for count in 10, 16:
        with pytest.raises(Refusal):
            rig.resize(grant, count)
    assert rig.snapshot() == before


def test_a_resize_moves_between_shared_and_pinned_unless_pinning_was_demanded(rig):
    grant = rig.create(1.5)
    assert cpus(rig.resize(grant, 2)) == "0-1"
    assert (cpus(rig.resize(grant, 2.5)), rig.shared) == ("", "0-15")
    demanding = rig.create(2, pod("a", {"cpus.bayplan/container.app": "exclusive"}))
    with pytest.raises(Refusal, match="requests 2500m"):
        rig.resize(demanding, 2.5)


def test_a_creation_that_is_never_confirmed_expires(rig):
    lost, confirmed = rig.create(2), rig.create(2)
    lifecycle.advance(rig.ledger, confirmed, STARTED)
    lifecycle.advance(rig.ledger, rig.ledger.grants.rows[confirmed.id], CREATED)
    lifecycle.expire(rig.ledger, lifecycle.PROVISIONAL_SECONDS)
    assert lost.id in rig.ledger.grants.rows
    lifecycle.expire(rig.ledger, lifecycle.PROVISIONAL_SECONDS + 1)
    assert [(g.id, g.phase) for g in rig.ledger.grants.rows.values()] == [(confirmed.id, STARTED)]


def test_after_a_reboot_containers_get_their_old_cpus_in_any_order(rig):
    old = {name: rig.create(4, pod(name)).cpus for name in "abc"}
    lifecycle.reboot(rig.ledger, "next", rig.now)
    assert (rig.shared, rig.ledger.node_state.boot) == ("0-15", "next")
    assert cpus(rig.create(2)) == "12-13"
    assert {name: rig.create(4, pod(name)).cpus for name in "cab"} == old


def test_cpus_stop_waiting_for_pods_that_do_not_return_after_a_reboot(rig):
    rig.create(4, pod("gone"))
    rig.create(4, pod("back"))
    lifecycle.reboot(rig.ledger, "next", 0)
    lifecycle.run_pod(rig.ledger, pod("back"))
    lifecycle.expire(rig.ledger, lifecycle.REBOOT_SECONDS + 1)
    assert [claim.uid for claim in rig.ledger.claims.rows.values()] == ["back"]


def found(rig, count, on, of=None, **more):
    return rig.container(count, of, running=True, **more)._replace(cpus=cpulist.parse(on))


def test_pinned_containers_are_adopted_where_they_stand(rig):
    (grant,) = rig.adopt(found(rig, 2, "3,12", throttled=False, mems=0b10, memory=12))
    assert (cpus(grant), mems(grant), grant.phase) == ("3,12", "1", STARTED)
    assert mems(rig.create(2, memory=12)) == "0"


def test_the_kubelets_pinning_is_adopted_even_with_a_quota(rig):
    pinned, shared = rig.adopt(found(rig, 2, "2-3"), found(rig, 0.5, "0-1,4-15"))
    assert (cpus(pinned), cpus(shared)) == ("2-3", "")


@pytest.mark.parametrize("on", ["", "0-15"])
def test_a_container_that_ran_unpinned_stays_shared_until_it_restarts(rig, on):
    (grant,) = rig.adopt(found(rig, 2, on, pod("a")))
    assert rig.cpuset(grant) == "0-15"
    assert "restart it" in grant.request.notes[0]
    assert not rig.resize(grant, 4).cpus
    assert cpus(rig.create(2, pod("a"))) == "0-1"


def test_a_shared_pool_as_large_as_the_request_is_not_taken_for_pinning(rig):
    big, unpinned = rig.adopt(found(rig, 14, "0-13", throttled=False), found(rig, 2, "14-15"))
    assert (cpus(big), cpus(unpinned), rig.shared) == ("0-13", "", "14-15")


def test_of_two_containers_on_the_same_cpus_the_unthrottled_one_keeps_them(rig):
    doubtful, sure = rig.adopt(found(rig, 2, "2-3"), found(rig, 2, "2-3", throttled=False))
    assert (cpus(doubtful), cpus(sure)) == ("", "2-3")


def test_adoption_survives_a_changed_configuration():
    rig = PureNode(toml='cpu = { pin = "opt-in", reserved = "0-3" }')
    (grant,) = rig.adopt(found(rig, 2, "2-3", throttled=False))
    assert (rig.cpuset(grant), grant.request.pinned) == ("2-3", True)


def test_adoption_leaves_untouched_containers_alone():
    rig = PureNode(toml='cpu.allow = ["untouched"]')
    (grant,) = rig.adopt(found(rig, 2, "2-3", pod("a", asking(cpus="untouched")), throttled=False))
    assert (rig.cpuset(grant), rig.shared) == ("", "0-15")
