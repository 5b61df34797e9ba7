"""A plugin that misbehaves costs the container that needs it a clear refusal, and no other anything."""

import os
import re
import signal
import socket
import threading
import time

import pytest

from agent.plugins import admission, calls, peer_auth
from tests.fakes.cluster import cpus
from tests.plugins.helpers import SCRIPTED

HASTY = {"timeout_seconds": 0.3, "required": True}


@pytest.fixture(autouse=True)
def long_memory(monkeypatch):
    monkeypatch.setattr(admission, "FIRST_BLOCK_SECONDS", 300)
    monkeypatch.setattr(admission, "QUICK_CHECK_EVERY_SECONDS", 300)


def test_a_transient_failure_and_a_crash_are_retried(bench, scripted):
    bench.script(admit={"mishaps": ["retry", "retry"]}, allocate={"mishaps": ["crash"]})
    assert bench.got(bench.ask("a")) == "x/s0"
    assert [kind for kind, _ in bench.calls()][-3:] == ["allocate", "configure", "allocate"]
    assert len(bench.calls("admit")) == 3


def test_a_plugin_that_hangs_on_one_pod_is_spared_that_pod_and_serves_the_next(bench, monkeypatch):
    def with_little_time(line, *rest, allocate=calls.allocate):
        line.deadline = time.monotonic() + 0.3
        return allocate(line, *rest)

    bench.script(allocate={"mishaps": ["hang"]})
    with monkeypatch.context() as patch:  # so that a busy machine cannot make an earlier call late
        patch.setattr(calls, "allocate", with_little_time)
        patch.setattr(admission, "FAIR_SHARE", 0)
        assert "plugin x has not answered Allocate in time; see to the plugin" in bench.refused("a", cpu=4)
    assert len(cpus(bench.run("plain", 4))) == 4
    (bench.host.folder / "go").touch()
    bench.script()
    bench.runtime.restart_agent()
    assert "has been too late 1 time, and is not asked again for" in bench.refused("a", cpu=4)
    assert len(bench.calls("admit")) == 1
    assert bench.got(bench.ask("b")) == "x/s0"
    assert bench.leases()[-2:] == [("release", "a", "s0"), ("allocate", "b", "s0")]


def test_a_plugin_that_passes_its_checks_and_stalls_two_pods_is_spared_all(bench):
    for pod in "ab":
        bench.script(HASTY, admit={"mishaps": ["retry"] * 100})
        bench.refused(pod)
        bench.script({"required": True})
        bench.errands()
    assert "has been too late 2 times" in bench.refused("c")
    assert "keeps answering too late" in bench.runtime.unhealthy_plugins()[0]


def test_a_frozen_plugin_is_waited_for_once_and_is_back_after_a_check(bench, scripted, start):
    start("other", *SCRIPTED)
    bench.script(name="other")
    bench.ask("warm", "x")
    bench.script(HASTY)
    scripted.process.send_signal(signal.SIGSTOP)
    try:
        assert "plugin x has not answered Configure in time" in bench.refused("a")
        bench.script({"timeout_seconds": 1e6, "required": True})  # so another wait would never end
        assert "plugin x has not answered Configure in time" in bench.refused("b")
        assert bench.got(bench.ask("c", "other/seats")) == "other/s0"
        bench.runtime.restart_agent()
        assert bench.runtime.unhealthy_plugins() == [
            "plugin x has not answered Configure in time; containers that need it are refused"
        ]
    finally:
        scripted.process.send_signal(signal.SIGCONT)
    bench.errands()
    assert not bench.runtime.unhealthy_plugins()
    assert bench.got(bench.ask("b")) == "x/s0"


def test_a_plugin_that_is_gone_or_never_was(bench):
    bench.script(HASTY)
    bench.unplug("x")
    assert re.match("plugin x (cannot be reached at|has not answered)", bench.refused("a"))
    assert "plugin x has no socket at" in bench.runtime.unhealthy_plugins()[0]
    assert "plugin y, which this node lacks" in bench.refused("b", "y")
    assert list(bench.runtime.engine.view.ledger.plugin_health.rows) == ["x"]
    bench.script({"required": False})
    bench.runtime.engine.view.refresh()
    assert (bench.runtime.unhealthy_plugins(), len(bench.runtime.problems())) == ([], 1)


@pytest.mark.parametrize(
    ("call", "script", "words"),
    [
        ("allocate", {"bytes": "ffffffffff"}, "answered Allocate with garbage"),
        ("allocate", {"bytes": "1005"}, "answered Allocate with garbage"),  # a number for a path
        ("allocate", {"bytes": "1202fffe"}, "answered Allocate with garbage"),  # not UTF-8
        ("allocate", {"bytes": "1200", "times": 200_000}, "answered Allocate with more than 256 KiB"),
        ("allocate", {"rlimits": {"memlock": "lots"}}, "'lots' is not a value for memlock"),
        ("allocate", {"mishaps": ["bug"]}, "has failed at Allocate: KeyError, which its log explains;"),
        ("admit", {"preferredNodes": "0-99999999999"}, "answered Admit with garbage"),
        ("list", {"devices": [{"id": "a,b", "pool": "seats"}]}, "'a,b' is no device id"),
        ("list", {"devices": [{"id": "a", "pool": "seats"}] * 2}, "device a is listed twice"),
        ("list", {"devices": [{"id": "a", "pool": "p", "pciAddress": "../x"}]}, "is no PCI address"),
        ("configure", {"mishaps": ["refuse"]}, "has failed at Configure: not today"),
    ],
)
def test_garbage_costs_one_container(bench, call, script, words):
    bench.script(**{call: script})
    assert words in (refusal := bench.refused("a", cpu=4))
    assert refusal.startswith("plugin x ")
    assert cpus(bench.run("plain", 4)) == {2, 3, 4, 5}
    bench.script()
    assert bench.got(bench.ask("b")) == "x/s0"


def test_a_socket_that_speaks_something_else(bench):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(bench.host.run / "plugins/web.sock"))
        listener.listen()

        def answer():
            with listener.accept()[0] as connection:
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        bench.table("web")
        assert "plugin web does not speak gRPC" in bench.refused("a", "web")


def test_a_plugin_of_another_version(bench, scripted):
    bench.script(version=2)
    try:
        assert "plugin x speaks version 2 of the plugin API, and bayplan 1" in bench.refused("a")
    finally:
        scripted.kill()


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"user": os.getuid() + 1}, f"is served by user {os.getuid()}, but plugins.x.user is"),
        ({"user": "no-such-user"}, "but plugins.x.user is no-such-user"),
        ({"unit": "vendor.service"}, "not by vendor.service"),
        (None, "not by bayplan-plugin-x.service"),
    ],
)
def test_a_stranger_on_the_socket_is_told_nothing(bench, rules, words):
    bench.script(rules)
    if not rules:
        del bench.tables["x"]["user"]
        bench.table("unused")
    assert words in bench.refused("a")
    assert not bench.calls()


@pytest.mark.parametrize(
    ("cgroups", "unit"),
    [
        ("0::/system.slice/a.service", "a.service"),
        ("0::/system.slice/system-b.slice/b@1.service/worker", "b@1.service"),
        ("3:cpuset:/\n1:name=systemd:/system.slice/a.service\n0::/", "a.service"),
        ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/a.service", "user@1000.service"),
        ("0::/kubepods.slice/cri-containerd-1.scope/system.slice/a.service", ""),
        ("", ""),
    ],
)
def test_only_the_systems_own_units_count(cgroups, unit):
    assert peer_auth.unit_of(cgroups) == unit
