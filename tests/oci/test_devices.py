"""The wrapper and the hook find a container's devices as the NRI door does."""

import pytest

from agent.doors.oci import pod_lookup
from agent.hooks.oci import translate
from agent.policy import config
from tests.fakes import machines
from tests.oci.helpers import in_pod

ADDRESS = "0000:81:00.0"
NODE = {"path": "/dev/accel0", "type": "c", "major": 261, "minor": 0}
PRIVILEGED = [{"path": "/dev/kmsg", "type": "c", "major": 1, "minor": 11}, NODE]
CDI_SPEC = "{kind: a.com/b, devices: [{name: 00, containerEdits: {deviceNodes: [{path: /dev/accel0}]}}]}"


@pytest.mark.parametrize(
    ("variables", "rules", "annotations", "first_cpu"),
    [
        ([], [], {}, 2),
        ([f"PCIDEVICE_A={ADDRESS}"], [], {}, 8),
        ([], [{"allow": True, "type": "c", "major": 261, "minor": 0}], {}, 8),
        ([], [], {"cdi.k8s.io/b": "a.com/b=00"}, 8),
    ],
)
def test_a_privileged_container_is_pinned_beside_its_device(door, variables, rules, annotations, first_cpu):
    machines.write_pci(door.host.root, f"pci0000:80/{ADDRESS}", 1, char="261:0")
    machines.put(door.host.root, "etc/cdi/b.yaml", CDI_SPEC)
    name, spec = in_pod("job", annotations=annotations)
    spec["process"]["env"] += variables
    spec["linux"]["devices"] = PRIVILEGED
    spec["linux"]["resources"]["devices"] = [{"allow": True, "access": "rwm"}, *rules]
    assert min(door.cpus(door.create(name, spec))) == first_cpu


@pytest.mark.parametrize(("locality", "netns"), [("cache", ""), ("devices", "/run/netns/p")])
def test_a_burstable_pods_network_namespace_is_read_only_to_follow_its_nics(door, locality, netns):
    sandbox = in_pod("p", kind="sandbox")[1]
    sandbox["linux"]["namespaces"] = [{"type": "network", "path": "/run/netns/p"}]
    door.bundle("sandbox-job-1", sandbox)
    name, spec = in_pod("job-1", qos="burstable", annotations={"locality.bayplan": locality})
    found, bundle = translate.container(name, spec), str(door.bundle(name, spec))
    assert pod_lookup.completed(found, bundle, config.parse({}), nri_is_up=False).pod.netns == netns
