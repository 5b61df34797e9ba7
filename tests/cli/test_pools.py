"""Named pools and locality in `status`, `explain`, the metrics and the history."""

import json
import re

import pytest

from agent.api import report
from agent.state import history
from tests.cli.helpers import bayplan, serving
from tests.cli.test_records import metrics, recorded
from tests.cli.test_status import drawn

POOLS = "[cpu_pools.batch]\nmin = 2\nmax = 4\n[cpu_pools.media]\ncpus = '14-15'\n[cpu_pools.spare]\n"
JOIN, LOCAL = {"cpu-pool.bayplan": "batch"}, {"locality.bayplan": "numa-node"}


def populate(cluster):
    """Pool batch has CPUs 2-3. One local container is on node 1, and the other fits on no node."""
    cluster.run("job", 1.5, "burstable", JOIN)
    cluster.run("db", 2, annotations=LOCAL)
    cluster.run("near", 0.5, "burstable", LOCAL)
    cluster.run("wide", 7, "burstable", LOCAL)
    return cluster


def status_of(cluster):
    return report.status(cluster.runtime.engine.view)


def test_the_json_has_the_pools_and_each_containers_place(host):
    host.configure(POOLS)
    with serving(host) as cluster:
        populate(cluster)
        state = json.loads(bayplan(host, "status", "--json"))
        explained = json.loads(bayplan(host, "explain", "job", "--json"))["containers"][0]["granted"]
        assert "it is a member of pool batch" in bayplan(host, "explain", "job")
        assert "the shared CPUs of NUMA node 1" in bayplan(host, "explain", "near")
        assert bayplan(host, "status", LC_ALL="C").isascii()
    assert (state["pools"]["shared"], explained["cpu_pool"]) == ("6-13", "batch")
    assert list(state["cpu_pools"][0]) == [
        *("name", "cpus", "min", "max", "fixed", "members", "requested_millicpus", "widened")
    ]
    assert [tuple(each.values()) for each in state["cpu_pools"]] == [
        ("batch", "2-3", 2, 4, "", 1, 1500, False),
        ("media", "14-15", 2, 2, "14-15", 0, 0, False),
        ("spare", "", 0, 0, "", 0, 0, False),
    ]
    fields = "pool", "cpu_pool", "locality", "unit", "widened", "options"
    assert {each["pod"]: tuple(map(each.get, fields)) for each in state["containers"]} == {
        "db": ("exclusive", "", "", "", False, {}),
        "job": ("shared", "batch", "", "", False, {"cpu-pool": "batch"}),
        "near": ("shared", "", "numa-node", "8-15", False, {"locality": "numa-node"}),
        "wide": ("shared", "", "numa-node", "8-15", True, {"locality": "numa-node"}),
    }


def test_the_picture_marks_each_pool_and_the_list_has_its_members(tunable):
    state = status_of(populate(tunable(POOLS)))
    text = "\n".join(drawn(state))
    assert "16 CPUs, 2 pinned, 4 in named pools" in text
    assert "## 11 AA ··  0-7" in text and "·· ·· ·· 22  8-15" in text
    assert "· shared  # reserved  1 pool batch  2 pool media  A a container's own\n" in text
    assert text[text.index("1 pool batch  1 container") :].partition("\n\nproblem:")[0].splitlines() == [
        "1 pool batch  1 container  2 CPUs: 2-3  requested=1500m  min=2  max=4",
        "    default/job/main   request=1500m",
        "",
        "2 pool media  0 containers  2 CPUs: 14-15  requested=0  fixed",
        "",
        "3 pool spare  0 containers  no CPUs  requested=0",
        "",
        "shared  2 containers  8 CPUs: 6-13",
        "    default/near/main  request=500m  cpus=8-13  locality=numa-node",
        "    default/wide/main  request=7  locality=numa-node (widened)",
    ]
    table = "\n".join(drawn(state, everything=True))
    assert re.search(r"cpu-pool +batch +batch", table)
    assert re.search(r"locality +numa-node +numa-node \(widened\)", table)


def test_members_that_run_on_the_shared_pool_show_that(host, tunable):
    cluster = tunable(POOLS)
    cluster.run("job", 3, "burstable", JOIN)
    host.configure("[cpu_pools.batch]\ncpus = '2-3'")
    cluster.runtime.handlers.catch_up()
    assert "fixed  (widened)\n   default/job/main  request=3  cpus=2-15\n" in "\n".join(
        drawn(status_of(cluster))
    )
    host.configure()
    cluster.runtime.handlers.catch_up()
    assert "CPUs: 2-15\n   default/job/main  request=3  cpu-pool=batch\n" in "\n".join(
        drawn(status_of(cluster))
    )


@pytest.mark.parametrize("width", [44, 80])
def test_more_than_nine_pools_get_wider_marks_and_no_line_is_too_long(tunable, width):
    cluster = tunable("".join(f"[cpu_pools.team-{cpu:02}]\ncpus = '{cpu}'\n" for cpu in range(5, 16)))
    cluster.run("db", 2)
    for number in range(13):
        cluster.run(f"job{number}", 0.01, "burstable", {"cpu-pool.bayplan": "team-15"})
    lines = drawn(status_of(cluster), width)
    assert max(map(len, lines)) <= width
    rows = re.findall(r"^│ +(?:cache \d +)?((?:\S{4} )+) +\d+-\d+ ", "\n".join(lines), re.MULTILINE)
    marks = "".join(rows).replace(" ", "")
    assert marks == "####AaAa··" + "".join(f"{number:02}" for number in range(1, 12))
    text = "\n".join(lines)
    assert text.count("11 pool team-15") == 2 and "13 in default" in text and "/job" not in text


def test_the_metrics(host, tunable):
    recorded(host, populate(tunable(POOLS)))
    found = metrics(host)

    def series(name):
        return {
            ",".join(re.findall('"(.*?)"', key)): float(value)
            for key, value in found.items()
            if key.startswith(f"bayplan_{name}{{") and float(value)
        }

    named = {"0,shared,batch": 2, "1,shared,media": 2}
    assert series("cpus") == {"0,exclusive": 2, "0,reserved": 2, "0,shared": 2, "1,shared": 6} | named
    assert series("containers") == {"exclusive": 1, "shared": 2, "shared,batch": 1}
    assert series("cpu_pool_max_cpus") == {"batch": 4, "media": 2}
    assert series("cpu_pool_requested_cpus") == {"batch": 1.5}
    assert (series("local_containers"), series("widened_containers")) == ({"numa-node": 2}, {"numa-node": 1})


def test_the_history_says_when_a_pool_grows_and_shrinks(host, tunable):
    cluster = tunable("[cpu_pools.batch]")
    job = cluster.run("job", 1, "burstable", JOIN)
    cluster.refusal("large", 99, "burstable", JOIN)
    cluster.update(job, cpu=2)
    cluster.update(job, cpu=3)
    cluster.delete(job)
    assert [each for each in recorded(host, cluster) if each[0] != "refused"] == [
        ("granted", "job", "gets the CPUs of pool batch"),
        ("grew", "", "pool batch: from no CPUs to CPUs 8-9"),
        ("grew", "", "pool batch: from CPUs 8-9 to CPUs 8-11"),
        ("shrank", "", "pool batch: from CPUs 8-11 to no CPUs"),
    ]
    assert {each.cpu_pool for each in history.read(host.state) if each.event != "refused"} == {"batch"}


def test_the_history_says_when_a_container_is_widened_and_narrowed(host, tunable):
    cluster = tunable()
    near = cluster.run("near", 7, "burstable", LOCAL)
    cluster.update(near, cpu=9)
    cluster.update(near, cpu=8)
    assert recorded(host, cluster) == [
        ("granted", "near", "gets the shared CPUs within 8-15"),
        ("widened", "near", "runs on all shared CPUs, until there is room within 8-15"),
        ("narrowed", "near", "runs on the shared CPUs within 8-15"),
    ]
