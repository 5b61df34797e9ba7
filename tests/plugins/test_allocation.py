"""Plugins that behave: what they are told, what they decide, and that nothing is lost."""

import json
import shutil

import pytest

from agent.api import report
from agent.environment import Mode
from agent.errors import Refusal
from tests.fakes import machines
from tests.fakes.cluster import cpus, mems
from tests.plugins.helpers import SEATS


def devices(*nodes, **more):
    return {
        "devices": [{"id": f"d{n}", "pool": "p", "numaNode": node} for n, node in enumerate(nodes)]
    } | more


def test_a_plugin_is_told_of_the_machine_its_section_and_the_container(bench):
    bench.ask("db", "x/seats=2", cpu=4)
    (_, setup), _, (_, candidate), (_, allocation) = bench.calls()
    assert (setup["apiVersions"], setup["name"], setup["reservedCpus"]) == ([1], "x", "0-1")
    assert json.loads(setup["configJson"])["list"] == SEATS
    assert [node["cpus"] for node in setup["machine"]["nodes"]] == ["0-7", "8-15"]
    assert (candidate["counts"], candidate["freeDevices"]) == ({"seats": 2}, ["s0", "s1", "s2"])
    assert candidate["container"]["annotations"] == {"plugins.bayplan": "x/seats=2"}
    assert (allocation["devices"], allocation["exclusiveCpus"]) == (["s0", "s1"], "2-5")


def test_devices_are_held_alone_and_counted(bench):
    assert [bench.got(bench.ask(pod, "x/seats")) for pod in "ab"] == ["x/s0", "x/s1"]
    assert not bench.adjustments.popitem()[1].linux.devices
    assert "2 devices of pool x/seats, but this node has 3, of which 2 are held by" in bench.refused(
        "c", "x/seats=2"
    )
    assert "no such pool on this node; use seats" in bench.refused("c", "x/chairs")


@pytest.mark.parametrize(
    ("pod", "wish", "cpu", "crowded"),
    [
        ("other", "x/seats=2", 2, True),
        ("other", "x/seats=3", 2, False),  # one is unhealthy
        ("other", "x/seats", 99, False),
        ("holder", "x/seats", 0, False),
    ],
)
def test_devices_that_other_pods_hold_are_a_lack_of_room(bench, pod, wish, cpu, crowded):
    bench.script(list={"devices": [*SEATS["devices"][:2], SEATS["devices"][2] | {"fault": "too hot"}]})
    holder = bench.pods[bench.ask("holder", "x/seats=2").pod_id]
    refusal = bench.refusal(holder, name="second") if pod == "holder" else bench.refused(pod, wish, cpu)
    (row,) = bench.runtime.engine.view.ledger.refusals.rows.values()
    assert bool(row.crowded_since) == crowded, refusal


def test_status_and_explain_show_an_allocation_but_not_its_values(bench):
    bench.script({"variables": ["KEY"]}, allocate={"variables": {"KEY": "secret"}})
    bench.ask("db", "x/seats=2")
    bench.runtime.restart_agent()
    engine = bench.runtime.engine
    assert report.status(engine.view).containers[0].devices == ["x/s0", "x/s1"]
    (account,) = report.accounts(engine.view, "", "db")
    assert "plugin x gave it s0, s1 and variable KEY" in account.reasons
    assert "secret" not in account.to_json()


def test_a_plugin_refuses_in_its_own_words_and_nothing_is_held(bench):
    bench.script(admit={"mishaps": ["refuse"]}, allocate={"mishaps": ["refuse"]})
    assert [bench.refused(pod, cpu=4) for pod in "ab"] == ["plugin x refuses it: not today  [2J"] * 2
    assert not bench.runtime.engine.view.ledger.grants.held
    assert bench.got(bench.ask("c")) == "x/s0"
    assert bench.leases() == [("allocate", "b", "s0"), ("release", "b", "s0"), ("allocate", "c", "s0")]


def test_cpus_follow_the_devices_and_devices_the_cpus(bench):
    machines.write_pci(bench.host.root, "pci0000:80/0000:80:01.0", 1)
    bench.script(list={"devices": [{"id": "vf", "pool": "p", "pciAddress": "0000:80:01.0"}]})
    near = bench.ask("a", "x/p", cpu=2)
    assert mems(near) == "1"
    bench.delete(near)
    bench.script(list=devices(0, 1))
    assert bench.got(bench.ask("b", "x/p", cpu=8)) == "x/d1"  # node 0 has only six


def test_linked_devices_go_together(bench):
    bench.script(list=devices(0, 0, 0, 0, links=[{"devices": ["d1", "d3"], "cost": 1}]))
    assert bench.got(bench.ask("a", "x/p=2")) == "x/d1,x/d3"


def test_a_preference_is_followed_where_it_can_be(bench):
    bench.script(admit={"preferredDevices": ["s2", "unheard-of"], "preferredNodes": "1,9"})
    first, second = bench.ask("a", cpu=6), bench.ask("b", cpu=4)
    assert [(bench.got(each), mems(each)) for each in (first, second)] == [("x/s2", "1"), ("x/s0", "0")]


def test_a_large_pool_can_be_used_to_its_last_device(bench):
    bench.script(list=devices(*[0] * 50, *[1] * 46))
    got = [bench.got(bench.ask(pod, "x/p=32")).split(",") for pod in "abc"]
    assert len({device for each in got for device in each}) == 96


def test_an_unhealthy_device_is_not_handed_out_but_stays_where_it_is(bench):
    holder = bench.ask("a")
    sick = [each | {"fault": "too hot"} for each in SEATS["devices"][:2]]
    bench.script(list={"devices": [*sick, SEATS["devices"][2]]})
    assert bench.got(bench.ask("b")) == "x/s2"
    assert "2 are held by other containers and 1 is unhealthy (too hot)" in bench.refused("c")
    engine = bench.runtime.engine
    assert engine.view.ledger.grants.rows[holder.id].from_plugins == ["x/s0"]
    assert "plugin x: device s0 is unhealthy: too hot" in bench.runtime.problems()


@pytest.mark.parametrize("stopped", [True, False])
def test_a_restarted_container_gets_its_devices_back_after_their_release(bench, stopped):
    first, second = bench.ask("a"), bench.ask("b")
    bench.delete(first)
    if stopped:
        bench.stop(second)
    assert bench.got(bench.run(bench.pods[second.pod_id])) == "x/s1"
    assert bench.leases()[-2:] == [("release", "b", "s1"), ("allocate", "b", "s1")]


def test_a_resize_keeps_the_allocation(bench):
    grown = bench.ask("a", cpu=2)
    bench.update(grown, cpu=4)
    bench.errands()
    assert (len(cpus(grown)), bench.got(bench.ask("b"))) == (4, "x/s1")
    assert not bench.calls("release")


def test_a_killed_plugin_is_told_everything_again(bench, scripted):
    first = bench.ask("a")
    scripted.kill()
    bench.runtime.restart_agent()
    assert bench.got(bench.ask("b")) == "x/s1"
    (held,) = bench.calls("configure")[-1][1]["allocations"]
    assert (held["container"]["id"], held["devices"]) == (first.id, ["s0"])


@pytest.mark.parametrize("reboot", [False, True])
def test_a_missed_release_is_made_up_for_once(bench, scripted, reboot):
    gone = bench.ask("a")
    bench.unplug("x")
    if reboot:
        bench.host.boot("second")
        bench.containers.clear()
    else:
        bench.delete(gone)
        bench.errands()
    bench.runtime.restart_agent()
    bench.synchronize()
    bench.plug("x", scripted.path)
    for _ in range(2):
        bench.errands()
    assert bench.leases() == [("allocate", "a", "s0"), ("release", "a", "s0")]


def test_an_agent_that_dies_after_the_plugin_has_allocated_leaves_a_release_owed(bench, monkeypatch):
    monkeypatch.setattr("agent.plugins.validate.applied", lambda *_: exit())
    with pytest.raises(SystemExit):
        bench.ask("a")
    bench.runtime.restart_agent()
    bench.errands()
    assert bench.leases() == [("allocate", "a", "s0"), ("release", "a", "s0")]


def test_a_device_whose_release_fails_is_kept_from_others(bench):
    bench.script(release={"mishaps": ["bug"]})
    bench.delete(bench.ask("a"))
    assert bench.got(bench.ask("b")) == "x/s1"
    assert "has failed at Release" in bench.runtime.problems()[0]
    assert bench.got(bench.ask("c")) == "x/s0"


def test_a_release_that_stays_busy_keeps_back_only_its_own_device(bench):
    gone = bench.ask("a")
    bench.script({"timeout_seconds": 5, "required": True}, release={"mishaps": ["retry"] * 100})
    bench.delete(gone)
    assert bench.got(bench.ask("b")) == "x/s1"
    assert not bench.runtime.unhealthy_plugins()
    assert "has failed at Release: busy" in bench.runtime.problems()[0]


def test_allocations_outlive_the_checkpoint_and_cannot_be_forged(bench):
    first, forger = bench.ask("a"), bench.run("forger")
    first.variables.append(f"BAYPLAN_PLUGINS={bench.got(first)}".encode())
    forger.variables.append(b"BAYPLAN_PLUGINS=x/s1")
    bench.runtime.close()
    shutil.rmtree(bench.host.state)
    for file in bench.host.run.glob("checkpoint.db*"):
        file.unlink()
    bench.runtime.restart_agent()
    bench.synchronize()
    assert bench.got(bench.ask("b")) == "x/s1"
    bench.delete(first)
    bench.errands()
    assert bench.leases()[-1] == ("release", "a", "s0")


def test_an_observer_takes_the_devices_of_a_container_that_has_gone_for_free(bench):
    gone = bench.ask("a", "x/seats=3")
    gone.variables.append(f"BAYPLAN_PLUGINS={bench.got(gone)}".encode())
    bench.script(extra='[agent]\nmode = "observe"')
    bench.runtime.restart_agent()
    bench.synchronize()
    bench.delete(gone)
    bench.ask("b")
    assert not bench.runtime.engine.view.ledger.refusals.rows
    assert not bench.calls("release")


def test_a_profile_brings_a_plugin_that_an_annotation_cannot_shake_off(bench):
    profile = '[profiles.audited]\nmatch.namespaces = ["default"]\nplugins = ["x"]'
    bench.script({"namespaces": ["other"]}, extra=profile)
    assert bench.got(bench.run("a")) == bench.got(bench.ask("b", "")) == "x"
    assert "add it to plugins.x.namespaces" in bench.refused("c", "x/seats")


def test_a_plugins_namespaces_are_read_in_lower_case(bench):
    bench.script({"namespaces": ["Default"]})
    assert bench.got(bench.ask("a", "x")) == "x"


@pytest.mark.parametrize("wish", ["x=2", "x/seats=0", "x/seats=33", "../x", "x/seats,x/seats", "x/a/b"])
def test_a_malformed_wish_reaches_no_plugin(bench, wish):
    assert "write PLUGIN or PLUGIN/POOL=COUNT" in bench.refused("a", wish)
    assert not bench.runtime.engine.plugins.due()


def test_an_agent_that_only_observes_neither_allocates_nor_releases(bench, monkeypatch):
    before = bench.ask("a")
    monkeypatch.setattr(bench.runtime.environment, "mode", Mode.OBSERVE)
    bench.delete(before)
    bench.delete(bench.ask("b"))
    bench.errands()
    assert (bench.leases(), len(bench.calls("admit"))) == ([("allocate", "a", "s0")], 2)


@pytest.mark.parametrize(
    ("annotations", "namespace", "warmed"),
    [
        ({"plugins.bayplan/container.a": "x/seats,absent"}, "default", {"x"}),
        ({"plugins.bayplan": "x"}, "closed", set()),
        ({"profile.bayplan": "named"}, "closed", {"x"}),
        ({}, "audited", {"x"}),
        ({}, "default", set()),
    ],
)
def test_a_sandbox_warms_the_plugins_that_its_pod_may_use(bench, annotations, namespace, warmed):
    profiles = (
        '[profiles]\nnamed.plugins = ["x"]\nmatched = { plugins = ["x"], match.namespaces = ["audited"] }'
    )
    bench.script({"namespaces": ["default"]}, extra=profiles)
    bench.run_pod("a", annotations=annotations, namespace=namespace)
    assert bench.runtime.engine.plugins.due() == warmed


def test_a_device_is_not_lent_twice_when_its_holder_would_now_be_refused(bench):
    bench.script(extra="[rlimits.max]\nnofile = 4096")
    first = bench.ask("a", rlimits="nofile=4096")
    first.variables.append(f"BAYPLAN_PLUGINS={bench.got(first)}".encode())
    bench.script(extra="[rlimits.max]\nnofile = 1024")
    bench.runtime.close()
    for file in (*bench.host.state.glob("checkpoint.db*"), *bench.host.run.glob("checkpoint.db*")):
        file.unlink()
    bench.runtime.restart_agent()
    bench.synchronize()
    assert bench.got(bench.ask("b")) != bench.got(first)


def test_a_container_that_started_without_its_plugin_has_a_note(bench):
    bench.plant("a", 0, "burstable", {"plugins.bayplan": "x/seats"})
    bench.synchronize()
    assert "restart it" in report.status(bench.runtime.engine.view).containers[0].notes[0]


def test_an_operator_can_write_off_a_release_that_keeps_failing(bench):
    bench.script(release={"mishaps": ["bug"] * 50})
    bench.delete(bench.ask("a", "x/seats=3"))
    bench.errands()
    with pytest.raises(Refusal, match="--force"):
        bench.runtime.engine.operations.release("a", force=False)
    bench.runtime.engine.operations.release("a", force=True)
    assert bench.got(bench.ask("b")) == "x/s0"
