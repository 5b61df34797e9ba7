"""The wrapper's three calls, from its command line to the spec and the cgroups."""

import json
import os
import signal
import subprocess
import sys

import pytest

from agent import files
from agent.hooks import bypass, launch
from agent.hooks.oci.arguments import Command
from tests.oci.helpers import EXCLUSIVE, POOL, by_podman, cpu, in_pod

ALL_FIVE = {
    "rlimits.bayplan": "memlock=unlimited,nproc=50",
    "devices.bayplan": "/dev/null:/dev/sink",
    "load-balancing.bayplan": "off",
}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--root /r --log create --systemd-cgroup create --bundle /b --pid-file /p id",
            ("create", "id", "/b"),
        ),
        ("--log-format=json create -b /b --no-pivot id", ("create", "id", "/b")),
        ("-root /r create -bundle=/b=c --console-socket /s id", ("create", "id", "/b=c")),
        ("create id -b/b --preserve-fds 2", ("create", "id", "/b")),
        ("-- create -- -id", ("create", "-id", "")),
        ("delete -f id", ("delete", "id", "")),
        ("update -r - id", ("update", "id", "")),
        ("create --bundle", ("create", "", "")),
    ],
)
def test_command_lines(line, expected):
    command = Command(line.split())
    assert (command.name, command.id, command.value("bundle")) == expected


def test_a_container_gets_all_five_settings_and_its_removal_undoes_them(door):
    first = door.kernel.snapshot()
    sidecar = door.create(*in_pod("app", 0.5))
    name = door.create(*in_pod("db", annotations=ALL_FIVE))
    spec = door.spec(name)
    resources = spec["linux"]["resources"]
    assert resources["cpu"] == {"shares": 2048, "quota": 0, "cpus": "2-3", "mems": "0"}
    limits = {each["type"]: each["hard"] for each in spec["process"]["rlimits"]}
    assert limits == {"RLIMIT_CORE": 7, "RLIMIT_MEMLOCK": 2**64 - 1, "RLIMIT_NPROC": 50}
    assert len(spec["process"]["rlimits"]) == 3
    assert [(each["path"], each["minor"]) for each in spec["linux"]["devices"]] == [("/dev/sink", 3)]
    assert resources["devices"][1:] == [{"allow": True, "type": "c", "major": 1, "minor": 3, "access": "rw"}]
    assert "BAYPLAN_EXCLUSIVE_CPUS=2-3" in spec["process"]["env"]
    assert door.kernel.read(door.cgroups[name], "cpuset.cpus.partition") == "isolated"
    assert door.cpus(sidecar) == POOL - {2, 3}

    kept = door.host.run / "limits.db"
    assert kept.read_text() == f"--core=7:7 --memlock={2**64 - 1}:{2**64 - 1}\n"

    door.delete(name)
    assert not kept.exists()
    assert (door.cpus(sidecar), list(door.grants)) == (POOL, [sidecar])
    assert {path: text for path, text in door.kernel.snapshot().items() if "/run/" not in path} == first


def test_what_it_does_not_know_comes_out_unchanged_in_a_new_file(door):
    name, spec = in_pod("db")
    odd = '"future":{"big":123456789012345678901234567890,"exact":[0.10000000000000000001,1e400],"no":null}'
    spec["linux"]["resources"]["cpu"]["burst"] = 5
    spec["process"]["args"] = ["\u00e9\U0001f6a2", "\ud800"]
    path = door.bundle(name, f"{json.dumps(spec)[:-1]},{odd}}}") / "config.json"
    path.chmod(0o640)
    with path.open() as old:
        door.before["created"] = lambda: door.materialize(name)
        assert door.wrap("create", name, cwd=path.parent) == (0, "")
        assert '"cpus"' not in old.read(), "whoever has the file open sees the old one, whole"
    assert odd in path.read_text()
    edited = door.spec(name)
    assert (edited["linux"]["resources"]["cpu"]["burst"], edited["process"]["args"]) == (
        5,
        spec["process"]["args"],
    )
    assert (path.stat().st_mode & 0o777, os.listdir(path.parent)) == (0o640, ["config.json"])


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ('{"ociVersion": ', "is not JSON"),
        ("[]", "not a JSON object"),
        ('{"linux": {"resources": {"cpu": 4}}}', "breaks the OCI specification"),
        (in_pod("db", 99)[1], "asks for 99 exclusive CPUs"),
        (None, "No such file"),
    ],
)
def test_a_failure_is_one_line_in_the_runtimes_log_and_the_runtime_never_runs(door, spec, words):
    log = door.host.folder / "log.json"
    bundle = door.bundle("db", spec) if spec else "/no/such/bundle"
    status, stderr = door.wrap("--log", log, "--log-format", "json", "create", "-b", bundle, "db")
    assert (status, stderr.count("\n"), door.calls(), door.grants) == (1, 1, [], {})
    assert words in stderr
    assert (json.loads(log.read_text())["level"], json.loads(log.read_text())["msg"]) == (
        "error",
        stderr.strip(),
    )


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("kill -TERM $PPID; exec sleep 30", -signal.SIGTERM)]
)
def test_a_runtime_that_fails_ends_the_wrapper_the_same_way_and_holds_nothing(door, script, status):
    (door.host.folder / "fail-create").write_text(script)
    assert (door.try_create(*in_pod("db"))[0], door.grants) == (status, {})


def test_the_runtime_gets_its_descriptors_and_environment(door):
    (door.host.folder / "fail-create").write_text(
        'echo "$LISTEN_PID $$ ${LC_CTYPE-none} $(grep SigIgn /proc/self/status)" >/proc/self/fd/$KEPT'
    )
    read, write = os.pipe()
    name, spec = in_pod("db")
    addressed = "sh", "-c", 'LISTEN_PID=$$ exec "$@"', "sh"
    environment = {"KEPT": str(write), "PATH": os.defpath}
    door.before["created"] = lambda: door.materialize(name)
    door.wrap(
        "create", "-b", door.bundle(name, spec), name, pass_fds=[write], env=environment, prefix=addressed
    )
    os.close(write)
    with open(read) as pipe:
        addressee, own, locale, _, ignored = pipe.read().split()
    assert addressee == own
    assert (locale, int(ignored, 16) >> signal.SIGPIPE - 1 & 1) == ("none", 0)


def test_a_container_that_cannot_be_tuned_is_deleted_before_it_runs(door):
    door.kernel.refuses["cpuset.cpus.partition"] = 22
    status, stderr = door.try_create(*in_pod("db", annotations=ALL_FIVE), "--root", "/r")
    assert (status, door.calls()[-1], door.grants) == (1, "--root /r delete --force db", {})
    assert "load-balancing cannot be set" in stderr


def test_an_update_resizes_and_one_that_fails_is_undone(door):
    sidecar, name = door.create(*in_pod("app", 0.5)), door.create(*in_pod("db"))
    assert door.update(name, {"cpu": cpu(4) | {"cpus": "0-15"}, "pids": {"limit": 5}}) == (0, "")
    assert door.resources() == {
        "cpu": {"shares": 4096, "quota": 0, "cpus": "2-5", "mems": "0"},
        "pids": {"limit": 5},
    }
    assert door.cpus(sidecar) == POOL - door.cpus(name)
    assert "asks for 99" in door.update(name, {"cpu": cpu(99)})[1]
    (door.host.folder / "fail-update").write_text("exit 1")
    assert door.update(name, {"cpu": cpu(6)})[0] == 1
    assert (door.grants[name].cpus, door.cpus(sidecar)) == (0b111100, POOL - door.cpus(name))


def test_podmans_update_comes_in_a_file_which_stays_as_it_was(door):
    name = door.create(*by_podman("box", 2, EXCLUSIVE))
    file, text = door.host.folder / "given.json", '{"cpu":{"quota":400000,"period":100000}}'
    file.write_text(text)
    assert door.wrap("update", f"--resources={file}", name) == (0, "")
    assert (door.resources()["cpu"]["cpus"], file.read_text()) == ("2-5", text)


def test_an_update_that_repeats_the_device_rules_keeps_those_of_the_creation(door):
    name = door.create(*in_pod("db", annotations=ALL_FIVE))
    created = door.spec(name)["linux"]["resources"]["devices"]
    for sent in created[:1], created, None:
        assert door.update(name, {"cpu": cpu(4)} | ({"devices": sent} if sent else {})) == (0, "")
        assert door.resources().get("devices") == (sent and created)


def test_a_delete_that_fails_releases_nothing(door):
    name = door.create(*in_pod("db"))
    (door.host.folder / "fail-delete").write_text("exit 1")
    assert (door.wrap("delete", name)[0], list(door.grants)) == (1, [name])


def test_an_agent_that_dies_is_asked_again(door):
    door.before["create"] = lambda: "die"
    assert door.cpus(door.create(*in_pod("db"))) == {2, 3}


def test_with_the_agent_down_the_fallback_rule_applies_and_the_agent_catches_up(door):
    pinned = door.create(*in_pod("db"))
    door.lose_agent()
    for name, spec in in_pod("more"), by_podman("box", 2, EXCLUSIVE), by_podman("named", cpus="2-5"):
        status, stderr = door.try_create(name, spec)
        assert (status, stderr.count("\n"), "agent is not answering" in stderr) == (1, 1, True)
    assert door.update(pinned, {"cpu": cpu(4)})[0] == 1
    passed = [in_pod("web", 1, "burstable"), in_pod("dns", namespace="kube-system"), by_podman("plain", 2)]
    for name in [door.create(*each) for each in passed]:
        assert door.cpus(name) == POOL - {2, 3}
        assert {"type": "RLIMIT_CORE", "soft": 7, "hard": 7} in door.spec(name)["process"]["rlimits"]
    door.delete(pinned)

    door.agent.restart_agent()
    assert door.grants.keys() == {"web", "dns", "plain"}
    assert door.cpus("dns") == door.cpus("plain") == POOL


def test_with_no_fallback_file_all_start_unchanged(door):
    door.lose_agent()
    for folder in door.host.run, door.host.state:
        (folder / "fallback.json").unlink()
    name, spec = in_pod("db")
    assert door.spec(door.create(name, spec)) == spec
    assert files.read(door.host.run / "oci-missed").split()[0] == name


def test_under_bypass_all_pass_unchanged_and_are_adopted_afterwards(door):
    pinned, gone = door.create(*in_pod("db")), door.create(*in_pod("gone"))
    (door.host.run / bypass.ON).touch()
    for name, spec in in_pod("greedy", 99, annotations=ALL_FIVE), by_podman("box", 2, EXCLUSIVE):
        assert door.spec(door.create(name, spec)) == spec
    assert door.hook("createRuntime", *in_pod("hooked", 99)) == (0, "")
    assert door.update(pinned, {"cpu": cpu(99)}) == (0, "")
    assert door.resources() == {"cpu": cpu(99)}
    door.delete(gone)
    door.agent.handlers.reconcile()
    assert door.grants.keys() == {pinned, gone}

    (door.host.run / bypass.ON).unlink()
    door.agent.handlers.reconcile()
    assert door.grants.keys() == {pinned, "greedy", "box", "hooked"}
    assert door.cpus("greedy") == door.cpus("box") == door.cpus("hooked") == POOL - door.cpus(pinned)


def test_bypass_reaches_a_wrapper_that_is_waiting_for_the_agent(door):
    def give_up():
        (door.host.run / bypass.ON).touch()
        door.lose_agent()
        return "die"

    door.before["create"] = give_up
    name, spec = in_pod("db")
    assert door.spec(door.create(name, spec)) == spec


@pytest.mark.parametrize("module", ["wrapper", "hook"])
def test_the_clients_import_only_modules_written_in_c(module):
    script = f"import sys; sys.path.append({launch.ROOT!r}); before = set(sys.modules)\n"
    script += f"import agent.hooks.oci.{module}; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True).split()
    assert {name for name in loaded if name.partition(".")[0] != "agent"} <= {"_socket"}
