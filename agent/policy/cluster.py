"""The configuration's [cluster] table."""

import re
from typing import NamedTuple

from agent.policy import values
from agent.policy.values import Parser

DEDICATED, SHARED = "dedicated", "shared"


class Cluster(NamedTuple):
    kubeconfig: str = ""  # empty: nothing is published
    node_name: str = ""  # empty: as a client certificate or the kubelet has it
    events: bool = True
    resources: bool = True
    topology: bool = True
    informer_mode: str = DEDICATED
    taint: bool = False
    evict_after_seconds: float = 0  # zero: never
    kubelet_socket: str = ""  # empty: pod-resources/kubelet.sock in the kubelet's root directory
    notifications: bool = False

    @property
    def polls(self) -> bool:
        return self.notifications and bool(self.kubeconfig)


def _node_name(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", value):
        return value
    raise ValueError("use the name that `kubectl get nodes` shows")


SCHEMA: dict[str, Parser] = {
    "kubeconfig": values.path,
    "node_name": _node_name,
    "events": values.switch,
    "resources": values.switch,
    "topology": values.switch,
    "informer_mode": values.choice(DEDICATED, SHARED),
    "taint": values.switch,
    "evict_after_seconds": values.seconds,
    "kubelet_socket": values.path,
    "notifications": values.switch,
}
