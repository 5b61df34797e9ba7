"""`bayplan tune` as typed in a shell, against a served agent."""

import json

import pytest

from agent import files
from tests.cli.helpers import bayplan, serving
from tests.fakes.kernel import Kernel
from tests.fakes.machines import CPU
from tests.fakes.tuning import CONFIG


@pytest.fixture
def node(host, monkeypatch):
    Kernel(host, monkeypatch)
    host.configure(CONFIG)
    return host


def highest(host):
    return files.read(host.root / f"{CPU}/cpu2/cpufreq/scaling_max_freq")


def test_a_change_reaches_the_kernel_and_is_shown_and_recorded(node):
    with serving(node) as cluster:
        cluster.run("db", 2, annotations={"frequency.bayplan": "-3GHz"})
        printed = bayplan(node, "tune", "db", "--frequency", "-800MHz")
        assert printed == "default/db/main: changed frequency from -3000MHz to -800MHz\n"
        assert highest(node) == "800000"
        assert "an operator set frequency=-800MHz" in bayplan(node, "explain", "db")
        status = " ".join(bayplan(node, "status").split())
        assert "frequency=-800MHz (by an operator) requested-frequency=-3000MHz" in status
        assert "-3000MHz -800MHz (by an operator)" in " ".join(bayplan(node, "status", "--all").split())

        reply = json.loads(bayplan(node, "tune", "--governor", "performance", "default/db/main", "--json"))
        changed = {it["name"]: it["granted"] for it in reply["container"]["settings"] if it["by_operator"]}
        assert changed == {"governor": "performance", "frequency": "-800MHz"}
        bayplan(node, "tune", "db", "--reset")
        assert highest(node) == "3000000"
    entries = json.loads(bayplan(node, "history", "db", "--json"))["entries"]
    messages = [entry["message"] for entry in entries if entry["event"] == "tuned"]
    assert (len(messages), messages[0]) == (3, "changed frequency from -3000MHz to -800MHz")


def test_it_fails_under_the_bypass_and_in_observe_mode(node):
    def failure():
        done = bayplan(node, "tune", "db", "--frequency", "1GHz", check=False)
        assert (done.returncode, highest(node)) == (1, "2000000")
        return done.stderr

    with serving(node) as cluster:
        cluster.run("db", 2)
        bayplan(node, "bypass", "on")
        assert "bypass off" in failure()
    node.boot("second")
    node.configure('agent.mode = "observe"\n' + CONFIG)
    with serving(node) as cluster:
        cluster.run("db", 2)
        assert "observe mode" in failure()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "or else --reset alone"),
        (["--reset", "--governor", "performance"], "or else --reset alone"),
        (["--frequency", "-800"], "use a frequency with its unit"),
        (["--governor", "", "--frequency", "1GHz"], "use a governor's name"),
    ],
)
def test_wrong_usage_is_explained_without_an_agent(host, options, words):
    done = bayplan(host, "tune", "db", *options, check=False)
    assert (done.returncode, words in done.stderr) == (2, True)
