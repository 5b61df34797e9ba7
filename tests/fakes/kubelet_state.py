"""The kubelet's files of container resources, in the form that 1.34 writes on the test node."""

import json

from tests.fakes import machines

ACTUATED, ALLOCATED = "actuated_pods_state", "allocated_pods_state"


def record(host, uid, container="main", requests=None, file=ACTUATED):
    path = f"var/lib/kubelet/{file}"
    old = host.root / path
    entries = json.loads(json.loads(old.read_text())["data"])["entries"] if old.exists() else {}
    amounts = {name: str(amount) for name, amount in (requests or {}).items()}
    resources = {"limits": amounts, "requests": amounts} if amounts else {}
    entries.setdefault(uid, {"ContainerResources": {}})["ContainerResources"][container] = resources
    machines.put(host.root, path, json.dumps({"data": json.dumps({"entries": entries}), "checksum": 1}))
