"""Problems, refusals and placements as Events: when they are written, and what a real API server gets."""

import re

import pytest

from agent.cluster import events, kube, publisher
from agent.gen.rpc.bayplan.cluster.v1 import Inventory, Placement, Problem
from agent.hooks import bypass
from agent.topology import cpulist
from testnode.wait import until
from tests.cluster.control_plane import EVENTS, NODE, OTHER
from tests.cluster.publishing import denial, sandbox
from tests.fakes.cluster import cpus, mems


def writes(*rounds):
    """Each round is a time and an inventory. Returns the count and the message of each write."""
    sent, written = {}, []
    for now, inventory in rounds:
        current = events.of_inventory(inventory)
        sent = events.aged(sent, current, now)
        for event in current:
            if new := events.next_write(event, sent.get(event.digest), now):
                sent[event.digest] = new
                written.append((new.repeats, events.changes(new)["message"]))
    return written


def having(*texts, times=0):
    return Inventory(problems=[Problem("memory_short", "a/b/c", text, "uid", 1, times) for text in texts])


def test_a_lasting_problem_is_written_only_to_keep_it_from_expiring_whatever_its_figures():
    rounds = [(60 * minute, having(f"{900 + minute}Mi are left")) for minute in range(61)]
    assert writes(*rounds) == [(1, "c: 900Mi are left"), (2, "c: 930Mi are left"), (3, "c: 960Mi are left")]


def test_problems_of_one_reason_are_apart_and_one_that_returns_is_folded():
    both = having("seats-1 fails", "seats-2 fails")
    found = writes((1, both), (2, having("seats-2 fails")), (3, both))
    assert found == [(1, "c: seats-1 fails"), (1, "c: seats-2 fails"), (2, "c: seats-1 fails")]


def test_a_refusal_is_written_less_and_less_often_and_at_once_when_its_cause_changes():
    rounds = [(times, having("no room", times=times)) for times in range(1, 101)]
    found = writes(*rounds, (101, having("no permission", times=101)))
    assert [count for count, _ in found] == [*range(1, 11), 20, 40, 80, 101]
    assert found[-1][1] == "c: no permission"


def test_a_restart_on_the_same_cpus_and_the_passing_of_time_write_no_placement():
    pinned = Inventory(placements=[Placement("uid", "a/b/c", "2-3")])
    assert writes((1, pinned), (2, Inventory()), (300, pinned), (9000, pinned)) == [
        (1, "c: CPUs 2-3, memory not bound")
    ]


def test_an_observer_has_events_only_for_its_node():
    problems = [Problem("refusal_loop", "a/b/c", "x", "uid"), Problem("bad_configuration", "", "y")]
    inventory = Inventory(observing=True, problems=problems, placements=[Placement("uid", "a/b/c", "2")])
    assert [each.reason for each in events.of_inventory(inventory)] == ["BadConfiguration"]


def shown(control_plane):
    return {(it["involvedObject"]["name"], it["reason"]): it for it in control_plane.events()}


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_kubectl_shows_them_on_the_pod_and_on_the_node(
    served, control_plane, host, configure, publish, identity
):
    configure("[plugins.absent]", identity)
    pinned, large = sandbox(served, control_plane, "pinned"), sandbox(served, control_plane, "large")
    main = served.run(pinned, 2)
    served.run(sandbox(served, control_plane, "shared"), 0.5)
    served.refusal(large, 99)
    publish()
    other = served.run(pinned, 2, name="other")
    served.refusal(large, 99), served.refusal(large, 99)
    if identity == "own":  # which has to find the Events again, as after a reboot
        (host.run / "publish/.memo").write_text("damaged")
    publish()
    assert len(control_plane.events()) == 3
    lines = [
        f"{each.name}: CPUs {cpulist.render(cpulist.of(cpus(each)))}, memory nodes {mems(each)}"
        for each in (main, other)
    ]
    pods = control_plane.kubectl("describe", "pod", "pinned", "large")
    assert re.search(rf"Normal +Pinned .* bayplan +{'; '.join(lines)}\n", pods)
    assert re.search(
        r"Warning +RefusalLoop .*\(x3 over .* bayplan +main: its creation is being refused", pods
    )
    assert re.search(
        "Warning +PluginMissing .* plugin absent has no", control_plane.kubectl("describe", "node", NODE)
    )

    (host.run / bypass.ON).touch()
    publish()
    assert "bypass is on" in shown(control_plane)[NODE, "Bypassed"]["message"]


def test_an_expired_event_of_a_current_problem_comes_back(served, control_plane, publish, monkeypatch):
    served.run(sandbox(served, control_plane, "pinned"), 2)
    served.refusal(sandbox(served, control_plane, "large"), 99)
    publish()
    control_plane.api.request("DELETE", EVENTS)
    monkeypatch.setattr(events, "RENEW_SECONDS", 0)
    publish()
    assert list(shown(control_plane)) == [("large", "RefusalLoop")]


def test_one_that_is_rejected_holds_up_no_other_and_is_not_tried_at_each_run(
    served, control_plane, configure, publish, requests, monkeypatch, capsys
):
    served.refusal(served.run_pod("lost", namespace="gone"), 99)
    for name in "a", "b":
        served.run(sandbox(served, control_plane, name), 2)
    configure("events = false")
    publish()
    assert control_plane.events() == []
    configure()
    monkeypatch.setattr(publisher, "_MOST_EVENTS", 2)
    for _ in range(3):
        publish()
    assert sorted(shown(control_plane)) == [("a", "Pinned"), ("b", "Pinned")]
    assert len([each for each in requests if "/events" in each]) == 3
    assert "the Event RefusalLoop is left out" in capsys.readouterr().out


def test_its_own_identity_writes_no_event_in_anothers_name(control_plane):
    api = kube.Api(control_plane.kubeconfig("own"))
    event, sent = events.Event("key", "Test", {}), events.Sent({"": "text"}, 1)
    ours, theirs = events.content(event, sent, NODE), events.content(event, sent, OTHER)

    denied = denial(api, "bayplan may write only Events")

    until(lambda: denied("POST", f"{EVENTS}?dryRun=All", theirs), "the policy", 60, 0.1)
    assert denied("POST", EVENTS, ours | {"involvedObject": theirs["involvedObject"]})
    assert denied("POST", EVENTS, ours | {"source": {"component": "kubelet", "host": NODE}})
    control_plane.api.request("POST", EVENTS, theirs)
    taken = {key: ours[key] for key in ("source", "reportingInstance", "involvedObject")}
    assert denied("PATCH", f"{EVENTS}/{theirs['metadata']['name']}", taken, kube.MERGE)
    assert not denied("POST", EVENTS, ours)
