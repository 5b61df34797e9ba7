"""SIGKILL for the agent and the relay, and restarts of the runtime, while pods come and go."""

import time

import pytest

from agent.hooks import protocol
from tests.fakes.cluster import cpus, quota
from tests.faults.churn import Churn, wants
from tests.faults.node import running, wait_for
from tests.faults.supervisor import PLACES


@pytest.mark.parametrize("shared_by", ["slices", "updates"])
def test_kills_of_the_agent(host, campaign, shared_by):
    chance = campaign.chance
    with running(host) as node:
        churn, controls = Churn(node, campaign, f'[cpu]\nshared_by = "{shared_by}"'), node.controls
        while sum(controls.kills) < campaign.size(15, 500):
            if not controls.kill_countdown:
                # The last victim may still be dying. A request sent to it would meet two deaths.
                churn.wait_for_agent()
                # Some strike again while the successor recovers, or repeats the request.
                controls.anywhere = chance.random() < 0.2
                churn.may_refuse = chance.random() < 0.25
                points = 5000 if controls.anywhere else 80
                controls.next_kill_countdown = chance.randint(1, points // 3) if churn.may_refuse else 0
                controls.kill_countdown = chance.randint(1, points)
            churn.step()
            churn.wait_for_agent()
            churn.check()
        while controls.kill_countdown:
            churn.step()
        churn.finish()
        campaign.counts.update({f"kills {place}": n for place, n in zip(PLACES, controls.kills, strict=True)})
        assert controls.starts > sum(controls.kills)


@pytest.mark.parametrize("victim", ["relay", "runtime"])
def test_gaps_in_the_connection(host, campaign, victim):
    chance = campaign.chance
    with running(host) as node:
        churn, runtime = Churn(node, campaign), node.runtime

        def cut():
            """With a request open, which the agent has had time for or not."""
            time.sleep(chance.choice([0, 0.001, 0.01]))
            node.kill_relay() if victim == "relay" else runtime.restart()

        for _ in range(campaign.size(12, 1000)):
            runtime.cut = chance.randrange(10), cut
            while runtime.plugins:
                churn.step()
            for _ in range(chance.randrange(3)):
                churn.step()
            if victim == "relay":
                runtime.restart()
                node.start_relay()
            churn.synchronize()
            churn.wait_for_agent()
            judge_gap(churn, node.ledger().grants.rows, campaign.counts)
            churn.check()
        churn.finish()


def judge_gap(churn, grants, counts):
    """Each container that the gap has touched is as it should be, or `status` has a note on what it lacks."""
    missed, churn.runtime.missed = churn.runtime.missed, []
    counts.update({"gaps": 1, "events missed": len(missed)})
    assert grants.keys() == churn.containers.keys()
    for name in sorted({name for _, name in missed} & churn.containers.keys()):
        container, notes = churn.containers[name], " ".join(grants[name].notes)
        reported = "restart it to apply its settings" in notes
        if name in churn.pinned:
            churn.note_resize(container, churn.pinned[name])
            continue
        pinned = quota(container) <= 0
        if pinned:
            churn.pinned[name] = cpus(container)
        elif wants(container):
            assert reported or "restart it to pin it" in notes
            churn.without_settings.add(name)
        if not churn.has_rlimits(container):
            assert reported or "rlimits" in notes
        if (protocol.CREATE, name) in missed:
            counts["created in a gap and " + ("reported" if notes else "repaired")] += 1


def test_the_idle_exit_racing_an_event(host, campaign):
    with running(host) as node:
        controls = node.controls
        controls.short_rechecks = True
        churn = Churn(node, campaign, "[agent]\nidle_seconds = 0.001")
        for _ in range(campaign.size(8, 500)):
            seen = controls.idle_exits
            wait_for(lambda seen=seen: controls.idle_exits > seen or not controls.agent, "an idle exit")
            time.sleep(campaign.chance.uniform(0, 0.004))
            campaign.counts["events for an exiting agent" if controls.agent else "events just after"] += 1
            churn.step()
            churn.wait_for_agent()
            churn.check()
        churn.finish()
        assert "went away" not in node.log()
