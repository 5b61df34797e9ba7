"""Boots the node, installs bayplan, starts pods and shows what the kernel gave them."""

import sys

from agent.topology import cpulist
from testnode import host, probes
from testnode.emulation import EmulatorFault
from testnode.node import Node
from testnode.pods import container, pod

CONFIG = """
[profiles.radio]
load_balancing = false
rlimits = { memlock = "unlimited" }
devices = ["/dev/fuse"]
"""
PODS = [
    pod("web", container("server", "500m", guaranteed=False)),
    pod(
        "radio",
        container("baseband", 4),
        container("logs", "100m"),
        annotations={"profile.bayplan/container.baseband": "radio"},
    ),
]


def show(node: Node) -> None:
    node.put("/etc/bayplan/config.toml", CONFIG)
    for manifest in PODS:
        host.say(f"starting pod {manifest['metadata']['name']}")
        node.apply(manifest)
        node.wait_running(manifest["metadata"]["name"])
    print("\n$ bayplan status\n" + node.sh("bayplan status"))
    print(f"{'The kernel says':<18}{'CPUs':<8}{'memory':<8}{'quota':<8}{'memlock':<11}/dev/fuse")
    for manifest in PODS:
        name = manifest["metadata"]["name"]
        for spec in manifest["spec"]["containers"]:
            seen = probes.container(node, name, spec["name"])
            fuse = node.sh(f"test -c /proc/{seen.pid}/root/dev/fuse && echo yes || echo no").strip()
            cpus, mems, label = _listed(seen.cpus), _listed(seen.mems), f"{name}/{spec['name']}"
            print(f"{label:<18}{cpus:<8}{mems:<8}{seen.quota:<8}{seen.memlock:<11}{fuse}")
    print("CPUs without load balancing:", _listed(probes.unbalanced(node)))


def _listed(numbers: set[int]) -> str:
    return cpulist.render(cpulist.of(numbers))


def main() -> None:
    if reason := host.unsupported():
        raise host.NodeError(reason)
    with Node.start() as node:
        host.say("installing bayplan")
        node.install("make")
        show(node)


if __name__ == "__main__":
    try:
        main()
    except (EmulatorFault, host.NodeError, TimeoutError) as error:
        sys.exit(f"testnode: {error}")
