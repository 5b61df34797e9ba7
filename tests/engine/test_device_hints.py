"""Devices are found however they were passed, and a name that a pod can write is only a hint."""

import json
import tempfile

import pytest

from agent.doors.nri import translate
from agent.gen import nri_pb2 as nri
from agent.hooks.relay import trimming
from agent.placement import explain
from agent.policy import device_hints
from agent.policy.devices import Device
from agent.workload import NVIDIA_MOUNTS
from tests.fakes import gpu_machines, machines
from tests.fakes.cluster import cpus, mems
from tests.fakes.gpu_machines import WAYS, GpuHost, address, passed, uuid, visible
from tests.fakes.machines import GIB
from tests.fakes.pure_node import pod
from tests.fakes.runtime import Refused

# GPU 6 is /dev/nvidia7 on node 1, and GPU 1 is /dev/nvidia0 on node 0. GPU 7 is on a node without CPUs.
NODES = [0, 0, 0, 0, 1, 1, 1, 2]
STRICT = {"numa.bayplan": "single-numa-node"}


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:
        host = GpuHost(folder, NODES, memory={0: 16 * GIB, 1: 16 * GIB, 2: GIB})
        for node, row in enumerate(["10 21 120", "21 10 80", "120 80 10"]):
            machines.put(host.root, f"{machines.NODE}/node{node}/distance", row)
        yield host


def run(cluster, cpu=2, qos="guaranteed", settings=None, **how):
    return gpu_machines.run(cluster, f"job{len(cluster.pods)}", cpu, qos, settings, **how)


def grant_of(cluster, container):
    return cluster.runtime.engine.view.ledger.grants.rows[container.id]


def explained(cluster, container):
    view = cluster.runtime.engine.view
    return [
        it for it in explain.reasons(view.pools, view.ledger, grant_of(cluster, container)) if " is on " in it
    ]


@pytest.mark.parametrize(
    ("how", "source"),
    [
        ({"nodes": [6]}, "its spec"),
        (visible(f" {uuid(6)} ,6"), f"NVIDIA_VISIBLE_DEVICES={uuid(6)}"),
        (visible("6:1"), "NVIDIA_VISIBLE_DEVICES=6:1"),
        (visible(f"MIG-{uuid(6)}/1/0"), f"NVIDIA_VISIBLE_DEVICES=MIG-{uuid(6)}/1/0"),
        (visible(f"nvidia.com/gpu={uuid(6)}"), f"NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu={uuid(6)}"),
        (visible("1") | {"mounts": ["6", "imex/0"]}, f"the mount {NVIDIA_MOUNTS}/6"),
        ({"mounts": ["cdi/nvidia.com/gpu/6"]}, f"the mount {NVIDIA_MOUNTS}/cdi/nvidia.com/gpu/6"),
        (WAYS["DRA"](6), "CDI device dra.example.com/claim=claim6"),
        (WAYS["privileged, CDI annotation"](6) | {"rules": [6]}, "CDI device example.com/gpu=6"),
        ({"nodes": [6], "variables": [f"PCIDEVICE_A={address(6)}", "NVIDIA_VISIBLE_DEVICES=6"]}, "its spec"),
    ],
)
def test_explain_names_a_device_once_and_says_how_it_was_found(cluster, how, source):
    job = run(cluster, **how)
    assert explained(cluster, job) == [f"/dev/nvidia7, found through {source}, is on node 1, with its CPUs"]


def test_the_sriov_plugins_variables_name_pci_functions(cluster):
    info = json.dumps({address(1): {"generic": {"deviceID": address(1)}}})
    job = run(cluster, variables=[f"PCIDEVICE_A_INFO={info}", f"PCIDEVICE_A=mlx5_core.sf.2,{address(6)}"])
    assert explained(cluster, job) == [
        f"PCI device {address(6)}, found through PCIDEVICE_A, is on node 1, with its CPUs"
    ]


def test_a_gpu_on_a_node_without_cpus_draws_them_to_the_nearest(cluster):
    (sentence,) = explained(cluster, job := run(cluster, **visible(7)))
    assert mems(job) == "1"
    assert sentence.endswith("is on node 2, which has no CPUs, next to its CPUs")


NOTHING = [
    *map(visible, ["", "all", "none", "void", "6,void", "all,6", "8", "9" * 5000, "٦", "GPU-dead"]),
    *map(visible, ["MIG-0123abcd-89ab-cdef-0123-456789abcdef", "nvidia.com/gpu=all", "," * 100_000 + "6"]),
    {"variables": [f"PCIDEVICE_A=../devices/{address(6)},0000:ff:00.0,\0", f"PCIDEVICE_\x1b={address(6)}"]},
    {"mounts": ["../6"], "cdi": ["example.com/gpu=9", "../../x/y=6", "example.com/gpu"]},
    {"privileged": True},
]


def test_a_name_that_is_wrong_or_names_no_certain_device_is_ignored(cluster):
    for how in NOTHING:
        job = run(cluster, settings=STRICT, **how)
        assert (mems(job), explained(cluster, job)) == ("0", []), how
        cluster.delete(job)


def test_the_number_of_hints_is_bounded():
    many = range(1000)
    message = passed(
        nri.Container(),
        variables=[f"PCIDEVICE_{n}={','.join([address(6)] * 100)}" for n in many],
        mounts=map(str, many),
        annotations={f"cdi.k8s.io/{n}": f"a/b={n}" for n in many},
    )
    assert len(translate.container(message, pod()).hints) == 3 * device_hints.MOST


@pytest.mark.parametrize("text", ["{", "[", "[example.com/gpu, 6]", "kind: example.com/gpu\ndevices: [6]"])
def test_a_broken_cdi_spec_hides_no_other(host, cluster, text):
    for name in "a.yaml", "z.json":
        machines.put(host.root, f"var/run/cdi/{name}", f"{text} # example.com/gpu 6")
    assert mems(run(cluster, **WAYS["privileged, CDI annotation"](6))) == "1"


def test_a_cdi_device_that_is_not_in_the_spec_yet_is_looked_up_on_the_host(cluster, agent, monkeypatch):
    monkeypatch.setattr(agent.environment, "device", lambda path: Device(path, "c", 195, int(path[-1])))
    assert mems(run(cluster, **visible("example.com/gpu=6"))) == "1"


@pytest.mark.parametrize("scope", ["container", "pod"])
@pytest.mark.parametrize("policy", ["single-numa-node", "restricted"])
def test_a_strict_policy_follows_a_hint_but_refuses_nothing_for_it(cluster, policy, scope):
    settings = {"numa.bayplan": policy, "numa-scope.bayplan": scope}
    assert mems(run(cluster, 2, settings=settings, **visible("1,5,6"))) == "1"
    assert mems(run(cluster, 6, settings=settings, **visible(6))) == "1"
    late = run(cluster, 2, settings=settings, **WAYS["privileged, cgroup rule"](6))
    assert explained(cluster, late)[0].endswith("is on node 1, away from its CPUs")
    assert mems(late) == "0"


def test_it_still_refuses_for_a_cdi_device_in_the_spec(cluster):
    run(cluster, 8)
    container = passed(cluster.describe(cluster.run_pod("late", annotations=STRICT), cpu=2), **WAYS["DRA"](6))
    with pytest.raises(Refused, match="/dev/nvidia7 is on node 1"):
        cluster.create(container)


def test_a_hint_does_not_hold_a_strict_pods_set_in_place(cluster):
    of = cluster.run_pod("p", annotations=STRICT | {"numa-scope.bayplan": "pod"}, total=2.5)
    cluster.start(cluster.create(passed(cluster.describe(of, "sidecar", 0.5), **visible(1))))
    assert mems(cluster.create(passed(cluster.describe(of, cpu=2), nodes=[6]))) == "1"


def test_a_container_with_a_hint_stays_in_its_pods_set_if_there_is_no_other(cluster):
    of = cluster.run_pod("p", annotations=STRICT | {"numa-scope.bayplan": "pod"}, total=7)
    cluster.stop(cluster.run(of, 1, name="init"))
    run(cluster, 5, settings=STRICT, nodes=[6])
    assert mems(cluster.create(passed(cluster.describe(of, cpu=2), **visible(1)))) == "1"


@pytest.mark.parametrize("way", ["uuid", "privileged, DRA", "privileged, cgroup rule"])
def test_a_hint_survives_adoption_and_never_holds_a_device(host, cluster, agent, monkeypatch, way):
    machines.put(host.root, "dev/nvidia7", "")
    monkeypatch.setattr(type(agent.environment), "device", lambda _, path: Device(path, "c", 195, 7))
    host.configure('[device_pools.gpu]\ndevices = ["/dev/nvidia7"]\nnamespaces = ["*"]')
    job = run(cluster, **WAYS[way](6))
    before = explained(cluster, job)
    assert not cluster.adjustments[job.id].linux.devices
    agent.lose_checkpoint()
    cluster.synchronize()
    assert explained(cluster, job) == before != []
    picker = run(cluster, settings={"device-pools.bayplan": "gpu"}, **visible(6))
    assert explained(cluster, picker) == [
        "/dev/nvidia7 was picked from a pool and is on node 1, with its CPUs"
    ]


@pytest.mark.parametrize(
    ("locality", "found", "lookups"), [("machine", 0, 0), ("cache", 1, 0), ("devices", 1, 1)]
)
def test_a_shared_container_has_sites_only_with_a_locality(
    cluster, agent, monkeypatch, locality, found, lookups
):
    asked = []
    monkeypatch.setattr(agent.environment.locator, "nics", lambda netns: asked.append(netns) or ())
    of = cluster.run_pod("p", "burstable", {"locality.bayplan": locality})
    of.linux.namespaces.add(type="network", path="/run/netns/p")
    job = cluster.create(passed(cluster.describe(of, cpu=1), **visible(6)))
    assert (len(grant_of(cluster, job).request.sites), len(asked)) == (found, lookups)


def test_explain_goes_by_the_cpuset_of_a_shared_container(cluster):
    run(cluster, 8, nodes=[6])
    job = run(cluster, 1, "burstable", {"locality.bayplan": "devices"}, **visible(6))
    assert cpus(job) == set(range(2, 8))
    assert explained(cluster, job)[0].endswith("is on node 1, away from its CPUs")


def test_the_relay_keeps_the_names_of_cdi_devices_in_a_large_container():
    annotations = {f"other{n}": "x" * 1000 for n in range(100)} | {"cdi.k8s.io/gpu": "a/b=" + "c" * 250}
    whole = passed(nri.Container(), annotations=annotations, cdi=["d/e=f"], **visible(6))
    trimmed = trimming.trimmed(whole.SerializeToString(), [])
    assert len(trimmed) < 1000
    hints = [translate.container(each, pod()).hints for each in (whole, nri.Container.FromString(trimmed))]
    assert len(hints[0]) == 3
    assert hints[0] == hints[1]
