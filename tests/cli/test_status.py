import io
import json
import re
import subprocess
from collections import Counter

import pytest
from rich.console import Console

from agent.api import report
from agent.cli import status
from tests.cli import readme_status
from tests.cli.helpers import BAYPLAN, ENVIRONMENT, ESCAPED, HOSTILE, bayplan, serving
from tests.fakes.cluster import Cluster, cpus
from tests.fakes.host import DirectRuntime, Host
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import GIB, put


def drawn(state, width=80, **options):
    console = Console(file=io.StringIO(), width=width)
    return [line.plain for line in status.lines(state, console, **options)]


def test_the_readme_shows_what_the_command_prints():
    shown = readme_status.BLOCK.search(readme_status.README.read_text("utf-8"))[0]
    assert shown == readme_status.output(), "run `python -m tests.cli.readme_status`"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("h"), cores=128, nodes=2, adjacent=False, huge_pages={GIB: 4})
    runtime = DirectRuntime(host)
    cluster = Cluster(runtime)
    cluster.synchronize()
    pinned = {f"db{n}": cpus(cluster.run(f"db{n}", 1 + n % 7)) for n in range(60)}
    for n in range(190):
        cluster.run(f"web{n}", 0.1, "burstable", namespace=f"team{n % 2}")
    yield report.status(runtime.engine.view), pinned
    runtime.close()


@pytest.mark.parametrize("width", [60, 80, 200])
def test_each_of_512_cpus_shows_its_owners_key_and_no_line_is_too_long(crowded, width):
    state, pinned = crowded
    lines = drawn(state, width)
    assert max(map(len, lines)) <= width
    keys = dict(re.findall(r"^  (\w\w) default/(\w+)/main", "\n".join(lines), re.MULTILINE))
    symbols = {}
    for line in lines:
        if row := re.match(r"│ +(?:cache \d+ +)?((?:\S{4} )+) +(\d+)-\d+,", line):
            for core, word in enumerate(row[1].split(), int(row[2])):
                symbols |= {core: word[:2], core + 256: word[2:]}
    assert sorted(symbols) == list(range(512))
    assert {pod: {cpu for cpu in symbols if symbols[cpu] == key} for key, pod in keys.items()} == pinned
    counts = Counter(symbols.values())
    assert (counts["##"], counts["··"]) == (2, 510 - sum(map(len, pinned.values())))


def test_plain_containers_are_counted_unless_all_are_asked_for(crowded):
    brief, whole = ("\n".join(drawn(crowded[0], everything=each)) for each in (False, True))
    assert "95 in team0" in brief
    assert (brief.count("/web"), whole.count("/web")) == (0, 190)


def test_settings_idle_siblings_and_what_the_kernel_says_instead(tunable):
    cluster = tunable()
    cluster.run("quiet", 2, annotations={"smt.bayplan": "off"})
    moved = cluster.run("moved", 2)
    put(cluster.kernel.folder(cgroup_of(moved)), "cpuset.cpus.effective", "9")
    state = report.status(cluster.runtime.engine.view)
    text = "\n".join(drawn(state))
    assert "## A_ BB ··" in text and "_ kept idle" in text
    assert "cpus=2  mems=0  smt=off" in text
    assert "cpus=4-5  (actual: 9)" in text
    assert "OBSERVING" not in text
    state.mode = "observe"
    assert drawn(state)[0].startswith("OBSERVING")


def test_colour_only_where_it_is_wanted_and_text_from_pods_stays_text(host):
    with serving(host) as cluster:
        cluster.run("db", 4, name=HOSTILE)
        assert ESCAPED in bayplan(host, "status")
        assert bayplan(host, "status", "--all", LC_ALL="C").isascii()
        terminal = {"FORCE_COLOR": "1", "TERM": "xterm"}
        coloured = bayplan(host, "status", **terminal)
        assert "\x1b[30;43mA" in coloured
        assert "\x1b[2J" not in coloured
        assert set(re.findall(r"\x1b\[(.*?)m", bayplan(host, "status", NO_COLOR="1", **terminal))) <= set(
            "012"
        )
        assert json.loads(bayplan(host, "reconcile", "--json")) == {"problems": [], "repairs": []}


def test_watching_prints_a_document_for_each_change(host):
    command = [*BAYPLAN, "status", "--watch", "--json", "--config", host.config]
    with (
        serving(host) as cluster,
        subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as watch,
    ):
        try:
            assert json.loads(watch.stdout.readline())["containers"] == []
            cluster.create(cluster.describe(cluster.run_pod("db"), cpu=4, memory=GIB))
            changed = json.loads(watch.stdout.readline())
        finally:
            watch.terminate()
    assert changed["containers"][0]["exclusive_cpus"] == "2-5"
    assert changed["nodes"][0]["memory"] == [
        {"kind": "memory", "total": str(16 * GIB), "allocatable": str(16 * GIB), "charged": str(GIB)}
    ]
