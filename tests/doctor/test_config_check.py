import pytest

from agent.policy.request import OperatorTuning
from agent.topology import cpulist
from tests.fakes.cluster import cpus
from tests.fakes.kernel import Kernel


@pytest.fixture
def candidate(host):
    def write(reserved="0-1", more=""):
        file = host.folder / "elsewhere.toml"
        file.write_text(more + "\n" + host.config.read_text().replace("0-1", reserved))
        return file

    return write


def effects(verdict):
    return {(it["kind"], it["pod"]): it["message"] for it in verdict["effects"]}


def listed(container):
    return cpulist.render(cpulist.of(cpus(container)))


def test_the_configuration_in_force_affects_nothing(host, cri, cluster, bayplan):
    host.configure('devices.allow = ["/dev/fuse"]\nrlimits.default.core = 0\ncpu.allow = ["reserved"]')
    cluster.run("pinned", 2, annotations={"devices.bayplan": "/dev/fuse", "smt.bayplan": "off"})
    cluster.run("shared", 0.5, "burstable")
    cluster.run("infra", 0.5, "burstable", {"cpus.bayplan": "reserved"})
    status, verdict = bayplan("config", "check", "--json")
    assert (status, verdict["in_force"], verdict["containers"], verdict["effects"]) == (0, True, 3, [])
    assert "none is affected" in bayplan("config", "check")[1]


def test_the_prediction_for_a_candidate_matches_what_the_agent_does(host, cri, cluster, bayplan, candidate):
    host.config.write_text('devices.allow = ["/dev/fuse"]\n' + host.config.read_text())
    pinned = cluster.run("pinned", 2)
    shared = cluster.run("shared", 0.5, "burstable")
    fuse = cluster.run("fuse", 0.5, "burstable", {"devices.bayplan": "/dev/fuse"})
    held, before = listed(pinned), listed(shared)
    file = candidate(f"0-1,{held},15", "rlimits.default.core = 0")
    file.write_text(file.read_text().replace("/dev/fuse", "/dev/kvm"))
    status, verdict = bayplan("config", "check", "--json", file)
    assert (status, verdict["in_force"]) == (3, False)
    predicted = effects(verdict)
    assert listed(shared) == before

    host.config.write_text(file.read_text())
    cluster.stop(cluster.run("event", 0.1, "burstable"))
    assert predicted == {
        ("at-once", "shared"): f"cpuset: {before} -> {listed(shared)}",
        ("at-once", "fuse"): f"cpuset: {before} -> {listed(fuse)}",
        ("at-restart", "shared"): "rlimit core: unset -> 0:0",
        ("at-restart", "pinned"): "rlimit core: unset -> 0:0",
        ("refused", "fuse"): "device /dev/fuse is not allowed on this node; add it to devices.allow",
        ("on-reserved", "pinned"): f"it holds CPUs {held}, which this configuration reserves",
    }
    assert (listed(pinned), verdict["shared"]) == (held, listed(shared))

    # Now that the agent has followed the file, what waits for a restart still shows.
    verdict = bayplan("config", "check", "--json")[1]
    assert verdict["in_force"]
    assert effects(verdict) == {key: text for key, text in predicted.items() if key[0] != "at-once"}


def test_an_edit_that_the_agent_has_not_seen_yet(host, cri, cluster, bayplan):
    cluster.run("pinned", 2)
    cluster.run("shared", 0.5, "burstable")
    host.configure('[cpu]\npin = "opt-in"\nreserved = "0"')
    status, verdict = bayplan("config", "check", "--json", host.folder / "conf.d/test.toml")
    assert (status, verdict["in_force"]) == (0, False)
    assert list(effects(verdict)) == [("at-once", "shared"), ("at-restart", "pinned")]
    assert effects(verdict)["at-restart", "pinned"] == "cpus: exclusive -> shared"


def test_a_container_that_would_no_longer_fit(cri, cluster, bayplan, candidate):
    cluster.run("big", 8)
    verdict = bayplan("config", "check", "--json", candidate('0-1"\nmin_shared = "7'))[1]
    assert "min_shared" in effects(verdict)["refused", "big"]


def test_drop_ins_still_override_a_candidate(host, cri, bayplan, candidate):
    host.configure("cpu.reserved = '3'")
    assert bayplan("config", "check", "--json", candidate("5"))[1]["reserved"] == "3"


def test_a_wrong_or_absent_file(host, bayplan, candidate):
    status, verdict = bayplan("config", "check", "--json", candidate("99"))
    assert (status, verdict["valid"]) == (3, False)
    assert "elsewhere.toml: cpu.reserved: there is no CPU 99" in verdict["error"]
    assert bayplan("config", "check", host.folder / "absent.toml")[0] == 1


def test_it_validates_without_a_runtime_and_says_what_it_could_not_see(host, bayplan, candidate):
    file = candidate()
    file.write_text(file.read_text().replace("nri.sock", "other.sock"))
    status, printed = bayplan("config", "check", file)
    assert (status, printed[:6]) == (0, "valid:")
    assert "no container was checked" in printed and "paths.nri_socket needs" in printed


def test_a_change_of_mode_is_pointed_out(cri, cluster, bayplan, candidate):
    cluster.run("pinned", 2)
    (warning,) = bayplan("config", "check", "--json", candidate(more='agent.mode = "observe"'))[1]["warnings"]
    assert "without their settings" in warning


def test_an_operators_change_is_no_effect_of_the_configuration(host, cri, cluster, bayplan, monkeypatch):
    Kernel(host, monkeypatch)
    host.configure('tuning.allow = ["governor"]')
    cluster.run("pinned", 2)
    grant, _ = cluster.runtime.engine.operations.tune("pinned", OperatorTuning("performance"))
    assert grant.tuning.governor == "performance"
    host.configure()
    status, verdict = bayplan("config", "check", "--json")
    assert (status, verdict["containers"], verdict["effects"]) == (0, 1, [])
    status, report = bayplan("doctor", "--json")
    assert (status, report["refused"]) == (0, [])
