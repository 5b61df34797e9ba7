"""The shipped plugin, the manual's, one on another gRPC library, and the agent as a process."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from agent.host import device_nodes
from agent.policy.devices import Device
from testnode.wait import until
from tests.fakes import machines
from tests.fakes.cluster import mems
from tests.fakes.runtime import FakeRuntime
from tests.fakes.served import Served
from tests.plugins.helpers import ROOT, SCRIPTED, PluginCluster
from tests.simulate import helpers as manifests
from tests.simulate.conftest import (
    command,  # noqa: F401
    simulate,  # noqa: F401
)

COUNTED = "-m", "agent.plugins.counted"
ON_GRPCIO = """
import concurrent.futures, sys, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor())
calls = {"Configure": grpc.unary_unary_rpc_method_handler(lambda *_: b"\\x08\\x01")}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bayplan.plugin.v1.Plugin", calls)])
server.add_insecure_port(f"unix:{sys.argv[1]}")
server.start()
server.wait_for_termination()
"""


def network_card(root, drivers):
    """On node 1, with a function for each driver."""
    parent = machines.write_pci(root, "pci0000:80/0000:80:00.0", 1)
    machines.put(parent, "net/eth7/operstate", "up")
    machines.link(root, "sys/class/net/eth7/device", parent)
    for number, driver in enumerate(drivers):
        function = machines.write_pci(root, f"pci0000:80/0000:80:01.{number}", 1, group=40 + number)
        machines.link(parent, f"virtfn{number}", function)
        machines.link(function, "driver", root / "sys/bus/pci/drivers" / driver)
        machines.link(function, "iommu_group", root / f"sys/kernel/iommu_groups/{40 + number}")
    return parent


def test_the_shipped_plugin_gives_out_licences_and_healthy_functions(cluster, start, monkeypatch):
    monkeypatch.setattr(device_nodes, "lookup", lambda _, path: Device(path, "c", 240, len(path)))
    card = network_card(cluster.host.root, ["iavf", "vfio-pci", "vfio-pci"])
    start("counted", *COUNTED)
    pools = {
        "seats": {"count": 2, "variable": "SEATS"},
        "keys": {"ids": ["red", "blue"]},
        "vfs": {"functions_of": ["eth7"], "variable": "VFS"},
    }
    cluster.table("counted", variables=["SEATS", "VFS"], devices=["/dev/vfio/*"], config=pools)
    first = cluster.ask("a", "counted/seats=2,counted/keys,counted/vfs", cpu=2)
    variables = cluster.variables(first)
    assert (variables["SEATS"], variables["VFS"], mems(first)) == ("seats-0,seats-1", "0000:80:01.1", "1")
    assert "counted/red" in cluster.got(first)
    assert [each.path for each in cluster.adjustments[first.id].linux.devices] == [
        "/dev/vfio/vfio",
        "/dev/vfio/41",
    ]
    assert "1 is unhealthy (it is bound to iavf, not to vfio-pci)" in cluster.refused("b", "counted/vfs=2")
    machines.put(card, "net/eth7/operstate", "down")
    assert "2 are unhealthy" in cluster.refused("b", "counted/vfs")
    cluster.table("counted", config={"seats": {"count": "many"}})
    assert "plugins.counted.config.seats needs a count from 0 to 1024" in cluster.refused(
        "b", "counted/seats"
    )


def test_a_lowered_count_holds_for_the_licences_that_are_out(cluster, start):
    start("counted", *COUNTED)
    cluster.table("counted", config={"seats": {"count": 4}})
    held = [cluster.ask(pod, "counted/seats") for pod in "abcd"]
    cluster.table("counted", config={"seats": {"count": 2}})
    cluster.delete(held[0])
    cluster.delete(held[1])
    assert "which is beyond the count, is in use" in cluster.refused("e", "counted/seats")
    cluster.delete(held[3])
    cluster.ask("e", "counted/seats")
    cluster.refused("f", "counted/seats")


def test_the_manuals_plugin_works_with_the_manuals_configuration(cluster, start):
    text = (ROOT / "docs/plugins.md").read_text().partition("## Writing a plugin")[2]
    program, table = (re.search(f"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("python", "toml"))
    start("cards", "-c", program)
    cluster.table("cards", **tomllib.loads(table)["plugins"]["cards"])
    container = cluster.ask("a", "cards/fpga", cpu=8)
    assert (cluster.variables(container)["CARDS"], mems(container)) == ("right", "1")
    assert "plugin cards refuses it: a card needs exclusive CPUs" in cluster.refused("b", "cards/fpga")


@pytest.mark.parametrize("arguments", [("-c", ON_GRPCIO), COUNTED], ids=["grpcio", "kit"])
def test_a_plugin_can_listen_by_itself(cluster, arguments):
    cluster.table("own")
    with subprocess.Popen(
        [sys.executable, *arguments, cluster.host.run / "plugins/own.sock"], cwd=ROOT
    ) as own:
        try:
            assert cluster.got(cluster.ask("a", "own")) == "own"
        finally:
            own.kill()


@pytest.mark.skipif(os.getuid(), reason="only root can start a plugin as another user")
def test_a_plugin_is_whoever_answers_and_not_whoever_made_its_socket(cluster, start):
    start("meek", "-c", "import os; from agent.kit import *; os.setuid(4242); serve(Plugin())")
    cluster.table("meek", user="root")
    assert "is served by user 4242, but plugins.meek.user is root" in cluster.refused("a", "meek")
    cluster.table("meek", user=4242)
    assert cluster.got(cluster.ask("b", "meek")) == "meek"


def test_an_idle_plugin_exits_and_comes_back(cluster, start):
    plugin = start("brief", "-c", "from agent.kit import *; serve(Plugin(), idle_seconds=0.3)")
    cluster.table("brief")
    cluster.ask("a", "brief")
    assert plugin.process.wait(60) == 0
    assert cluster.got(cluster.ask("b", "brief")) == "brief"


def test_the_agent_starts_a_plugin_at_the_sandbox_and_releases_in_the_background(host, start):
    plugin = start("x", *SCRIPTED)
    with FakeRuntime(host.nri, timeout=120) as runtime:
        cluster = PluginCluster(host, runtime)
        cluster.script()
        served = Served(host, runtime)
        try:
            cluster.synchronize()
            cluster.delete(cluster.run("plain", 2))
            cluster.stop(cluster.run("waited for", 2))
            assert not plugin.starts
            pod = cluster.run_pod("a", annotations={"plugins.bayplan": "x/seats"})
            until(lambda: cluster.calls("list"), "the plugin to be warmed", 60, 0.02)
            cluster.stop(cluster.run(pod, 2))
            until(lambda: cluster.calls("release"), "the release", 60, 0.02)
        finally:
            served.relay.terminate()
            served.relay.wait(60)
    assert cluster.leases() == [("allocate", "a", "s0"), ("release", "a", "s0")]


def test_a_container_without_plugins_imports_nothing_of_grpc(cluster):
    cluster.ask("holder")
    cluster.runtime.close()
    script = f"""
import sys, types, agent.daemon.main
from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime
runtime = DirectRuntime(types.SimpleNamespace(config={str(cluster.host.config)!r}))
cluster = Cluster(runtime)
next(cluster._serial), next(cluster._serial)
cluster.delete(cluster.run("plain", 2))
assert runtime.engine.view.ledger.leases.rows and not runtime.engine.plugins.due()
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "agent.plugins.manager" in loaded
    assert not {"grpclib", "betterproto2", "h2", "agent.plugins.admission"} & set(loaded)


def test_a_simulation_says_that_it_asks_no_plugin(simulate):  # noqa: F811
    pod = manifests.pod(manifests.container(cpu="2"), annotations={"plugins.bayplan": "counted/seats"})
    result = simulate(pod, output=())
    assert not result.status
    assert "plugin counted was not asked, since this is a simulation" in " ".join(result.out.split())
