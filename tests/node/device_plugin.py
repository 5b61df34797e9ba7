"""A stand-in for a vendor's device plugin, whose devices are all the disk on the node's far NUMA node."""

import contextlib
import json
from pathlib import Path

from testnode.pods import NODE_NAME
from testnode.wait import until
from tests.node import common

DISK, CDI_NAME = "example.org/disk", "example.org/disk=far"
_UUID = "GPU-00000000-1111-2222-3333-444444444444"
_ADDRESS = "$(basename $(realpath /sys/block/vda/device/..))"
_SECTION = '[plugins."io.containerd.grpc.v1.cri"]'


@contextlib.contextmanager
def _serving(node, resource, *, variable="", cdi_name=""):
    def offered():
        return (
            node.api.request("GET", f"/api/v1/nodes/{NODE_NAME}")["status"]["allocatable"].get(resource)
            == "4"
        )

    node.put("/run/device_plugin.py", Path(__file__).with_name("device_plugin_server.py").read_text())
    command = f"/opt/bayplan/bin/python /run/device_plugin.py {resource} '{variable}' '{cdi_name}'"
    node.sh(f"systemd-run --collect --unit device-plugin {command}")
    try:
        until(offered, f"the kubelet to offer {resource}", common.PATIENCE)
        yield
    finally:
        node.sh("systemctl stop device-plugin", check=False)


@contextlib.contextmanager
def gpus(node):
    """Passed as NVIDIA's plugin does by default: in a variable, with no device node."""
    node.sh(f"""
        mount -t tmpfs none /proc/driver; folder=/proc/driver/nvidia/gpus/{_ADDRESS}; mkdir -p $folder
        printf 'GPU UUID: \\t {_UUID}\\nDevice Minor: \\t 0\\n' >$folder/information
        systemctl stop bayplan.service
    """)
    try:
        with _serving(node, "nvidia.com/gpu", variable=f"NVIDIA_VISIBLE_DEVICES={_UUID}"):
            yield
    finally:
        node.sh("umount /proc/driver; systemctl stop bayplan.service")


@contextlib.contextmanager
def cdi_disks(node):
    """Passed by a CDI name. containerd 1.7 has to be told to take those."""
    edits = {"deviceNodes": [{"path": "/dev/far", "hostPath": "/dev/vda"}]}
    spec = {"cdiVersion": "0.5.0", "kind": DISK, "devices": [{"name": "far", "containerEdits": edits}]}
    node.put("/var/run/cdi/disk.json", json.dumps(spec))
    config = node.sh("cat /etc/containerd/config.toml")
    node.put("/etc/containerd/config.toml", config.replace(_SECTION, f"{_SECTION}\nenable_cdi = true", 1))
    try:
        common.restart_runtime(node)
        with _serving(node, DISK, cdi_name=CDI_NAME):
            yield
    finally:
        node.put("/etc/containerd/config.toml", config)
        node.sh("rm /var/run/cdi/disk.json")
        common.restart_runtime(node)
