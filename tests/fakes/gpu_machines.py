"""Made-up machines with eight of NVIDIA's GPUs, and each way of passing one to a container.

A GPU is known by its index, which follows the PCI addresses. The minors are in another order.
"""

import json

import yaml

from agent.gen import nri_pb2 as nri
from agent.topology import cpulist
from agent.workload import NVIDIA_MOUNTS
from tests.fakes import machines
from tests.fakes.host import Host

GPUS = range(8)
SHAPES = {
    "2 sockets": {"cores": 20},
    "2 sockets, 5 caches each": {"cores": 20, "caches": 5},
    "8 nodes": {"cores": 24, "nodes": 4, "caches": 4},
    "8 nodes, 2 caches each": {"cores": 24, "nodes": 4, "caches": 8},
    "8 nodes, 64 CPUs": {"cores": 16, "nodes": 4, "caches": 8},
}


def minor(gpu):
    return (gpu * 3 + 5) % 8


def uuid(gpu):
    return f"GPU-{gpu:08x}-89ab-cdef-0123-456789abcdef"


def address(gpu):
    return f"0000:{gpu + 1:x}1:00.0"


def device_node(gpu):
    return nri.Device(path=f"/dev/nvidia{minor(gpu)}", type="c", major=195, minor=minor(gpu))


class GpuHost(Host):
    """The GPUs are dealt out to the nodes in order, unless `on` lists a node for each."""

    def __init__(self, folder, on=None, **shape):
        super().__init__(folder, **shape)
        nodes = shape.get("sockets", 2) * shape.get("nodes", 1)
        self.node_of = on or [gpu * nodes // len(GPUS) for gpu in GPUS]
        for gpu in GPUS:
            bus = f"0000:{gpu + 1:x}0"
            machines.write_pci(self.root, f"pci{bus}/{bus}:01.0/{address(gpu)}", self.node_of[gpu])
            information = f"Model: \t\t Fake\nGPU UUID: \t {uuid(gpu)}\nDevice Minor: \t {minor(gpu)}"
            machines.put(self.root, f"proc/driver/nvidia/gpus/{address(gpu)}/information", information)
            claim = _cdi_spec("dra.example.com/claim", {f"claim{gpu}": gpu})
            machines.put(self.root, f"var/run/cdi/claim{gpu}.json", json.dumps(claim))
        static = _cdi_spec("example.com/gpu", {str(gpu): gpu for gpu in GPUS})
        machines.put(self.root, "etc/cdi/gpus.yaml", yaml.safe_dump(static))

    def cpus_near(self, gpu):
        """The CPUs of its node."""
        text = (self.root / machines.NODE / f"node{self.node_of[gpu]}/cpulist").read_text()
        return set(cpulist.members(cpulist.parse(text.strip())))


def _cdi_spec(kind, gpus):
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": [{"path": device_node(gpu).path}]}}
        for name, gpu in gpus.items()
    ]
    return {"cdiVersion": "0.6.0", "kind": kind, "devices": devices}


def passed(
    container, *, nodes=(), rules=(), variables=(), mounts=(), annotations=None, cdi=(), privileged=False
):
    """Adds to an NRI container. `nodes` and `rules` are GPUs, and `mounts` are below NVIDIA's folder."""
    linux = container.linux
    linux.devices.extend(map(device_node, nodes))
    if privileged:
        linux.devices.extend(
            [nri.Device(path="/dev/kmsg", type="c", major=1, minor=11), *map(device_node, GPUS)]
        )
        linux.resources.device_rules.add(allow=True)
    for gpu in rules:
        linux.resources.device_rules.add(
            allow=True, type="c", major={"value": 195}, minor={"value": minor(gpu)}
        )
    container.variables.extend(each.encode() for each in variables)
    for name in mounts:
        mount = nri.Adjustment.Mount(destination=f"{NVIDIA_MOUNTS}/{name}", source="/dev/null")
        container.mounts.append(mount.SerializeToString())
    for key, value in (annotations or {}).items():
        container.annotations.append(nri.Container.Annotation(key=key, value=value).SerializeToString())
    container.cdi_devices.extend(nri.Container.CdiDevice(name=name) for name in cdi)
    return container


def visible(names):
    return {"variables": [f"NVIDIA_VISIBLE_DEVICES={names}"]}


# From a GPU to the arguments of `passed`.
WAYS = {
    "device node": lambda gpu: {"nodes": [gpu]},
    "uuid": lambda gpu: visible(uuid(gpu)),
    "index": visible,
    "mount": lambda gpu: visible(NVIDIA_MOUNTS) | {"mounts": [uuid(gpu)]},
    "CDI name in the variable": lambda gpu: visible(f"nvidia.com/gpu={gpu}"),
    "PCIDEVICE": lambda gpu: {"variables": [f"PCIDEVICE_EXAMPLE_COM_GPU={address(gpu)}"]},
    "DRA": lambda gpu: {"nodes": [gpu], "cdi": [f"dra.example.com/claim=claim{gpu}"]},
    "privileged, uuid": lambda gpu: visible(uuid(gpu)) | {"privileged": True},
    "privileged, DRA": lambda gpu: {"cdi": [f"dra.example.com/claim=claim{gpu}"], "privileged": True},
    "privileged, CDI annotation": lambda gpu: {
        "annotations": {"cdi.k8s.io/gpu": f"example.com/gpu={gpu}"},
        "privileged": True,
    },
    "privileged, cgroup rule": lambda gpu: {"rules": [gpu], "privileged": True},
    "privileged, node listed twice": lambda gpu: {"nodes": [gpu], "privileged": True},
}


def run(cluster, name, cpu, qos="guaranteed", settings=None, **how):
    """Starts the only container of a new pod, whose annotations are `settings`. `how` is for `passed`."""
    container = cluster.describe(cluster.run_pod(name, qos, settings), cpu=cpu)
    return cluster.start(cluster.create(passed(container, **how)))
