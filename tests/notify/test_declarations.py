"""What a pod may declare, and which pods a selector matches."""

import json
import subprocess
import sys

import pytest

from agent.errors import Refusal
from agent.notify import selectors
from agent.policy import annotations, notifiers
from agent.policy.config import Config
from agent.policy.notifiers import Notifier
from agent.policy.settings import Setting
from agent.workload import STANDALONE_NAMESPACE, Pod
from tests.fakes.runtime import Refused
from tests.notify.helpers import KEY
from tests.simulate.helpers import SMALL, container, pod

LAUGHS = "a: &a [x, x]\n" + "".join(
    f"{b}: &{b} [*{a}, *{a}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)
)
WRONG = {
    "HUP": "write a YAML map of names",
    "a: HUP": "write a YAML map of names",
    "a: {signal: HUP}\n---\nb: {signal: HUP}": "write a YAML map of names",
    "? [a]\n: {signal: HUP}": "write a YAML map of names",
    "a: {signal: HUP}\nb: {signal": "not YAML at line 2",
    'a: {command: ["\\UFFFFFFFF"]}': "not YAML",
    LAUGHS: "YAML alias; write the value out",
    "a: {command: [[x]]}": "nested too deeply",
    "[" * 129: "128 opening brackets",
    "#" * 4097: "4096 characters",
    "".join(f"n{n}: {{signal: HUP}}\n" for n in range(17)): "17 notifiers; declare 16 or fewer",
    "a: {signal: HUP}\na: {signal: INT}": "'a' is given twice",
    "Reload: {signal: HUP}": "no name for a notifier",
    "a: {}": "notifier a needs a signal or a command",
    "a: {signal: HUP, command: [x]}": "give exactly one",
    "a: {signal: HUP, timout: 1}": "no field 'timout'; use signal, command, timeout or on",
    "a: {signal: 1}": "use a name such as HUP",
    "a: {signal: RTMIN+31}": "use a name such as HUP",
    "a: {signal: HUP, on: memory}": "write `on: cpus`",
    "a: {command: sync}": "as a list of words",
    "a: {command: []}": "as a list of words",
    'a: {command: ["\\0"]}': "has a NUL",
    'a: {command: ["\\ud800"]}': "surrogate",
    "a: {command: [x], timeout: 0}": "whole seconds from 1 to 600",
    "a: {command: [x], timeout: 601}": "whole seconds from 1 to 600",
}


def test_a_wrong_declaration_says_what_to_change():
    for text, remedy in WRONG.items():
        with pytest.raises(ValueError, match=remedy):
            notifiers.parse(text)


def test_the_narrowest_scope_counts_in_yaml_or_json():
    notes = {
        KEY: "bare: {signal: HUP}",
        f"{KEY}/pod": "a: {signal: sigusr1, on: cpus}\nb: {signal: RTMIN+3}",
        f"{KEY}/container.app": json.dumps({"c": {"command": ["sleep", 1], "timeout": 600}}),
        f"{KEY}/container.mute": "{}",
        "cpus.bayplan": "wrong, and beside the point",
    }
    assert annotations.declared_notifiers(notes, "other") == {"a": Notifier(10, on="cpus"), "b": Notifier(37)}
    assert annotations.declared_notifiers(notes, "app") == {"c": Notifier(0, ("sleep", "1"), 600)}
    assert annotations.declared_notifiers(notes, "mute") == {}


def test_creation_is_refused_for_a_wrong_declaration_and_for_a_signal_into_a_virtual_machine(cluster):
    assert "notifier a has no signal 'HOP'" in cluster.refusal("p", 1, annotations={KEY: "a: {signal: HOP}"})
    notes = {KEY: "a: {signal: HUP}", f"{KEY}/container.other": "a: {command: [x]}"}
    virtual = cluster.run_pod("vm", annotations=notes)
    virtual.runtime_handler = "kata-qemu"
    with pytest.raises(Refused, match=r"'kata-qemu' is virtual.*use a command"):
        cluster.run(virtual, 1)
    cluster.run(virtual, 1, name="other")


def test_a_container_outside_kubernetes_cannot_have_any():
    podman = Pod("id", "id", STANDALONE_NAMESPACE, "id")
    with pytest.raises(Refusal, match="needs a Kubernetes runtime"):
        notifiers.admit(Setting(notifiers.parse("a: {signal: HUP}"), "annotation", True), podman, Config())


def test_simulate_checks_them(host, bayplan):
    def simulate(text):
        manifest = host.folder / "pod.json"
        manifest.write_text(json.dumps(pod(container(cpu=1), annotations={KEY: text})))
        return bayplan("simulate", "--shape", SMALL, str(manifest))

    assert simulate("a: {signal: HUP, on: cpus}").status == 0
    wrong = simulate("a: {command: sync}")
    assert (wrong.status, "as a list of words" in wrong.out) == (3, True)


UNDECLARED = """
import sys, tempfile
import agent.api.control
from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime, Host
from agent.daemon.background import Background
from agent.daemon.chores import Chores
import anyio

async def main(folder):
    runtime = DirectRuntime(Host(folder))
    parts = runtime.engine, runtime.handlers
    cluster, background = Cluster(runtime), Background(*parts, Chores(*parts))
    cluster.synchronize()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(background.run)
        await anyio.wait_all_tasks_blocked()
        for name, notes in ("plain", {"numa.bayplan": "none"}), ("subscriber", {sys.argv[1]: sys.argv[2]}):
            cluster.update(cluster.run(name, 2, annotations=notes), cpu=4)
            background.consider()
            ours = "agent.notify", "agent.policy.notifiers", "yaml"
            print(*sorted(name for name in sys.modules if name.startswith(ours) and "yaml." not in name))
        tasks.cancel_scope.cancel()

with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, folder)
"""


def test_nothing_is_imported_until_a_container_declares_a_notifier():
    command = [sys.executable, "-c", UNDECLARED, KEY, "a: {signal: HUP, on: cpus}"]
    plain, subscriber = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert plain == ""
    assert subscriber == "agent.notify agent.notify.subscriptions agent.policy.notifiers yaml"


def test_selectors_mean_what_they_do_in_kubernetes():
    labels = {"app": "db", "example.com/tier": "a", "empty": "", "n": "5"}
    matching = [
        *("", "app", "app=db", "app == db", "app!=web", "absent!=x", "!absent", "empty=", "n>4", "n<6"),
        *("app in (web, db)", "app notin(web)", "absent notin (x)", " example.com/tier in (a,b) , ! x,app "),
    ]
    others = [
        "absent",
        "!app",
        "app=d",
        "app!=db",
        "absent=",
        "app in (a)",
        "app notin (a,db)",
        "app,x",
        "n>5",
    ]
    for text in *matching, *others, "app>1":
        assert selectors.matches(selectors.parse(text), labels) == (text in matching), text
    for text in (
        "app=db,",
        ",",
        "=db",
        "app=a b",
        "app in db",
        "app in (a",
        "!app=db",
        "n>x",
        "a=*",
        "a" * 5000,
    ):
        with pytest.raises(ValueError, match="the selector"):
            selectors.parse(text)
