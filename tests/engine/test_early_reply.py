"""Which events are answered before they are finished, and what a kill at that moment costs: nothing."""

import pytest

from agent.hooks import protocol
from agent.placement.records import STARTED
from tests.fakes.cluster import cpus
from tests.fakes.host import Died
from tests.fakes.kernel import cgroup_of

CREATE, START, STOP = protocol.CREATE, protocol.START, protocol.STOP
ALLOW = '[tuning]\nallow = ["load-balancing"]\n'


@pytest.fixture
def tunable(tunable):
    def with_processes(*arguments, **kind):
        cluster = tunable(*arguments, **kind)
        cluster.has_processes = True
        return cluster

    return with_processes


def killed_after_early_replies(cluster, kinds=(CREATE, START, STOP)):
    """Returns the list to which each such event is added."""
    agent, call, early = cluster.runtime, cluster.runtime.call, []

    def call_and_die(kind, message):
        try:
            return call(kind, message, die_after_early_reply=kind in kinds)
        except Died as death:
            early.append(kind)
            agent.restart_agent()
            agent.engine.maintenance.check_host()
            return death.reply

    agent.call = call_and_die
    return early


@pytest.mark.parametrize(
    ("config", "kind", "qos", "annotations", "expected"),
    [
        ("", {}, "burstable", {}, [CREATE, START, STOP]),
        ("", {}, "guaranteed", {}, [START, STOP]),
        ("", {"version": 1}, "burstable", {}, [START, STOP]),
        ('[rlimits]\ndefault = { nofile = "1024" }', {}, "burstable", {}, [START, STOP]),
        ('[cpu]\nshared_by = "updates"', {}, "guaranteed", {}, [START]),
        (ALLOW, {}, "guaranteed", {"load-balancing.bayplan": "off"}, []),
    ],
    ids=["plain", "pinned", "cgroup v1", "with rlimits", "with updates", "tuned"],
)
def test_a_reply_waits_for_all_that_its_container_depends_on(
    tunable, config, kind, qos, annotations, expected
):
    cluster, early = tunable(config, **kind), []
    cluster.run("web", 0.1, "burstable")
    handle = cluster.runtime.handlers.handle
    cluster.runtime.handlers.handle = lambda event, body, _: handle(
        event, body, lambda _: early.append(event)
    )
    cluster.delete(cluster.run("app", 2, qos, annotations))
    assert early == expected


def test_a_plain_container_is_found_again_before_it_starts(tunable):
    cluster = tunable()
    cluster.run("first", 0.1, "burstable")
    early = killed_after_early_replies(cluster, [CREATE])
    web = cluster.create(cluster.describe(cluster.run_pod("web", "burstable"), cpu=0.5))
    db = cluster.run("db", 2)
    cluster.start(web)
    grant = cluster.runtime.engine.view.ledger.grants.rows[web.id]
    assert (early, grant.phase, grant.request.size.millicpus) == ([CREATE], STARTED, 500)
    assert cluster.kernel.runs_on(web) == set(range(2, 16)) - cpus(db)
    assert cluster.runtime.problems() == []


def test_a_pinned_container_keeps_its_cpus_and_gives_them_back(tunable):
    cluster = tunable()
    web = cluster.run("web", 0.1, "burstable")
    early = killed_after_early_replies(cluster)
    db = cluster.run("db", 2)
    grant = cluster.runtime.engine.view.ledger.grants.pinned[db.id]
    assert (grant.phase, set(grant.placement.cpu_order)) == (STARTED, cpus(db))
    cluster.stop(db)
    assert early == [START, STOP]
    assert cluster.kernel.runs_on(web) == set(range(2, 16))


@pytest.mark.parametrize(
    ("file", "text"),
    [("cpuset.cpus", "0-15"), ("cpu.max", "200000 100000"), ("cgroup.threads", "")],
    ids=["a wrong cpuset", "a quota", "no process, as under gVisor"],
)
def test_a_start_waits_if_the_kernel_shows_anything_else(tunable, file, text):
    cluster = tunable()
    early, call = killed_after_early_replies(cluster), cluster.runtime.call

    def spoiled_before_the_start(kind, event):
        if kind == START:
            cluster.kernel.put(cluster.kernel.folder(cgroup_of(event.container)), file, text)
        return call(kind, event)

    cluster.runtime.call = spoiled_before_the_start
    db = cluster.run("db", 2)
    assert (early, cluster.kernel.runs_on(db)) == ([], cpus(db))
