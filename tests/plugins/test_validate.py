"""What a plugin may change in a container, through each door."""

import os

import pytest

from agent.errors import SetupError
from agent.policy import config
from tests.oci.conftest import (
    door,  # noqa: F401
    open_door,  # noqa: F401
)
from tests.oci.helpers import by_podman, in_pod
from tests.plugins.helpers import PluginCluster

RULES = {
    "devices": ["/dev/null", "/dev/std*"],
    "variables": ["LM_*", "BAYPLAN_*", "-*"],
    "mounts": ["/opt/vendor/*", "/opt/open/*", "/srv/scratch:/scratch/*:rw"],
    "rlimits": {"memlock": "1Mi", "nofile": "unlimited"},
}
CHANGES = {
    "deviceNodes": ["/dev/null"],
    "variables": {"LM_SEAT": "7"},
    "mounts": [
        {"source": "/opt/vendor/lib"},
        {"source": "/srv/scratch", "destination": "/scratch/a", "writable": True},
    ],
    "rlimits": {"memlock": "4096:8192"},
}


@pytest.fixture(autouse=True)
def folders(host):
    for name in "opt/vendor/lib", "opt/open/lib", "srv/scratch", "etc":
        (host.root / name).mkdir(parents=True, exist_ok=True)
    for name in "opt", "opt/vendor", "srv":
        (host.root / name).chmod(0o755)
    (host.root / "opt/open").chmod(0o777)
    (host.root / "opt/vendor/sly").symlink_to("../../etc")
    (host.root / "opt/vendor/current").symlink_to("lib")


def test_permitted_changes_reach_the_runtime(cluster):
    cluster.script(RULES, allocate=CHANGES)
    adjustment = cluster.adjustments[(container := cluster.ask("a")).id]
    assert cluster.variables(container)["LM_SEAT"] == "7"
    null = os.stat("/dev/null").st_rdev
    assert [(d.path, os.makedev(d.major, d.minor)) for d in adjustment.linux.devices] == [("/dev/null", null)]
    assert [(each.type, each.soft, each.hard) for each in adjustment.rlimits] == [
        ("RLIMIT_MEMLOCK", 4096, 8192)
    ]
    assert [(m.source, m.destination, *m.options) for m in adjustment.mounts[:2]] == [
        ("/opt/vendor/lib", "/opt/vendor/lib", "bind", "rprivate", "ro", "nosuid", "nodev"),
        ("/srv/scratch", "/scratch/a", "bind", "rprivate", "rw", "nosuid", "nodev"),
    ]


def test_a_link_is_resolved_before_the_runtime_sees_it(cluster):
    cluster.script(RULES, allocate={"mounts": [{"source": "/opt/vendor/current"}]})
    mount = cluster.adjustments[cluster.ask("a").id].mounts[0]
    assert (mount.source, mount.destination) == ("/opt/vendor/lib", "/opt/vendor/current")


def test_a_plugins_rlimit_beats_the_nodes_default_but_not_the_pods_own(cluster):
    cluster.script(RULES, extra="[rlimits]\ndefault.memlock = 1\nmax.memlock = 5", allocate=CHANGES)
    pair = cluster.ask("a"), cluster.ask("b", rlimits="memlock=5")
    assert [cluster.adjustments[each.id].rlimits[0].hard for each in pair] == [8192, 5]


def mount(source, destination="", writable=False):
    return {"mounts": [{"source": source, "destination": destination, "writable": writable}]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"deviceNodes": ["/dev/zero"]},
            "/dev/zero is not allowed on this node; add it to plugins.x.devices",
        ),
        ({"deviceNodes": ["/dev/null/../zero"]}, "is no plain path below /dev"),
        ({"variables": {"LD_PRELOAD": "x"}}, "LD_PRELOAD is not allowed; add it to plugins.x.variables"),
        ({"variables": {"BAYPLAN_PLUGINS": "x/s1"}}, "no plugin can set a variable 'BAYPLAN_PLUGINS'"),
        ({"variables": {"-PATH": ""}}, "no plugin can set a variable '-PATH'"),
        ({"variables": {"LM_A=b": ""}}, "no plugin can set a variable"),
        ({"variables": {"LM_A": "a\0b"}}, "LM_A has a NUL"),
        ({"variables": {f"LM_{n}": "" for n in range(257)}}, "more than 256 changes"),
        (mount("/etc"), "mount '/etc' is not allowed; add it to plugins.x.mounts"),
        (mount("/opt/vendor/.."), "is no plain absolute path"),
        (mount("/opt/vendor/sly"), "/opt/vendor/sly links to '/etc', which is not allowed"),
        (mount("/opt/vendor/absent"), "cannot be mounted: No such file"),
        (mount("/opt/vendor/lib", writable=True), "mount '/opt/vendor/lib:rw' is not allowed"),
        (mount("/opt/vendor/lib", "/usr/lib"), "mount '/opt/vendor/lib:/usr/lib' is not allowed"),
        (mount("/srv/scratch", "/scratch/.."), "is no plain absolute path"),
        (mount("/srv/scratch", "/.bayplan"), "/.bayplan is bayplan's own"),
        (mount("/opt/open/lib"), "others than root can replace what is in '/opt/open'"),
        ({"rlimits": {"memlock": "2Mi"}}, "set plugins.x.rlimits.memlock"),
        ({"rlimits": {"rtprio": "0"}}, "set plugins.x.rlimits.rtprio"),
        ({"rlimits": {"nofile": "unlimited"}}, "above the kernel's fs.nr_open"),
    ],
)
def test_a_plugin_that_exceeds_its_permissions_costs_one_container(cluster, changes, words):
    cluster.script(RULES, allocate=changes)
    assert words in (refusal := cluster.refused("a", cpu=2))
    assert refusal.startswith("plugin x may not make its changes: ")
    cluster.script(RULES, allocate=CHANGES)
    assert cluster.got(cluster.ask("b")) == "x/s0"
    assert cluster.leases()[1] == ("release", "a", "s0")


def test_a_plugin_cannot_hand_out_a_pools_device(cluster):
    (cluster.host.root / "dev").mkdir()
    (cluster.host.root / "dev/null").touch()
    cluster.script(RULES, extra='[device_pools.p]\ndevices = ["/dev/null"]', allocate=CHANGES)
    assert "/dev/null belongs to pool p" in cluster.refused("a")


def test_two_plugins_cannot_set_one_thing(cluster, scripted):
    cluster.plug("y", scripted.path)
    for name in "xy":
        cluster.script(RULES, name, allocate={"variables": {"LM_SEAT": name}})
    assert "plugin y may not make its changes: 'LM_SEAT' would be set twice" in cluster.refused("a", "x,y")


@pytest.mark.parametrize("line", ['mounts = ["opt"]', 'mounts = ["/a:/b:/c"]', "config = 3", "user = -1"])
def test_a_wrong_table_is_named(line):
    with pytest.raises(SetupError, match=f"c.toml: plugins.x.{line.split()[0]} cannot be"):
        config.parse({"c.toml": f"[plugins.x]\n{line}"})


@pytest.fixture
def door_cluster(host, door, scripted):  # noqa: F811
    made = PluginCluster(host, door.agent)
    made.plug("x", scripted.path)
    made.script(RULES, allocate=CHANGES)
    return made


def test_the_wrapper_makes_the_same_changes(door, door_cluster):  # noqa: F811
    spec = door.spec(door.create(*by_podman("a", annotations={"plugins.bayplan": "x/seats"})))
    assert {"LM_SEAT=7", "BAYPLAN_PLUGINS=x/s0"} < set(spec["process"]["env"])
    assert {"type": "RLIMIT_MEMLOCK", "soft": 4096, "hard": 8192} in spec["process"]["rlimits"]
    assert [each["path"] for each in spec["linux"]["devices"]] == ["/dev/null"]
    assert [(each["source"], "ro" in each["options"]) for each in spec["mounts"][:2]] == [
        ("/opt/vendor/lib", True),
        ("/srv/scratch", False),
    ]
    door.delete("a")
    door_cluster.run_checks()
    assert door_cluster.leases() == [("allocate", "a", "s0"), ("release", "a", "s0")]


def test_a_hook_refuses_what_it_cannot_give(door, door_cluster):  # noqa: F811
    status, complaint = door.hook("createRuntime", *in_pod("a", annotations={"plugins.bayplan": "x/seats"}))
    assert status
    assert "a hook cannot give the variables and mounts of plugin x" in complaint
