from agent.placement import lifecycle
from tests.fakes.pure_node import PureNode, pod


def told(rig, grant):
    return "; ".join(rig.reasons(grant))


def test_a_pinned_container_hears_what_there_was_to_choose_from():
    rig = PureNode(toml='device_pools.gpu.devices = ["/dev/gpu*"]\nprofiles.p.cores = "whole"')
    rig.host.plug("/dev/gpu0", 0)
    rig.occupy("0-1", memory=14)
    rig.stop(rig.create(2, memory=1))
    assert rig.reasons(rig.ask(4, memory=4, profile="p", device_pools="gpu")) == [
        "profile p sets cores=whole",
        "annotation device-pools.bayplan sets device-pools",
        "it holds CPUs 8-11, on NUMA node 1, in 1 L3 cache and 2 cores, none of them split",
        "they were the best fit among the free CPUs",
        "CPUs open to it then: 6 on node 0, 8 on node 1",
        "it avoided CPUs 2-3, kept for other pods",
        "its memory is bound to node 1",
        "it is charged 4096 MiB of memory on node 1",
        "too little memory for all of its limits was left on node 0",
        "/dev/gpu0 was picked from a pool and is on node 0, away from its CPUs",
        "the total cost of its devices was 21, the lowest that was found",
    ]


def test_each_way_to_come_by_cpus():
    rig = PureNode()
    assert "found running" in told(rig, rig.occupy("14-15"))
    rig.stop(rig.create(2, pod("a")))
    assert "before it restarted" in told(rig, grant := rig.create(2, pod("a")))
    assert "was resized" in told(rig, rig.resize(grant, 4))


def test_a_shared_container_hears_what_to_change():
    rig = PureNode()
    assert "requests 1500m; request a whole number" in told(rig, rig.create(1.5))
    assert "not Guaranteed" in told(rig, rig.create(2, pod(guaranteed=False)))
    rig = PureNode(toml='cpu.pin = "opt-in"')
    assert "cpu.pin is opt-in" in told(rig, rig.create(2))


def test_the_record_of_refusals_is_bounded_and_a_grant_clears_it():
    rig = PureNode()
    retried = rig.container(2, pod("a"))
    for now in range(200):
        lifecycle.note_refusal(rig.ledger, retried, "create", f"no {now}", now)
        lifecycle.note_refusal(rig.ledger, rig.container(), "create", "no", now)
    rows = rig.ledger.refusals.rows
    assert (len(rows), rows["a/app"][5:9]) == (lifecycle.MOST_REFUSALS, ("no 199", 0, 199, 200))
    rig.create(2, pod("a"))
    assert "a/app" not in rows
