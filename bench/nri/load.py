"""Pods and containers of a realistic size, as containerd describes them."""

import hashlib
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from agent.gen import nri_pb2 as nri
from tests.fakes.cluster import SLICES, resources
from tests.fakes.runtime import encode

PINNED_CPUS = 2
# Of NRI's fields that bayplan does not define, but has to skip.
_LABELS, _ANNOTATIONS, _MOUNTS = 5, 6, 9


class Workload(NamedTuple):
    pod: nri.Pod
    container: nri.Container


class Sharing(NamedTuple):
    """Where the shared containers of a row run, and what a creation must answer."""

    config: str = ""
    of_new: Mapping[str, str] = {}  # annotations
    of_running: Mapping[str, str] = {}
    cpus: tuple[int, ...] = (126,)  # how many a new one may get
    moves_others: bool = False


_JOIN, _NEAR = {"cpu-pool.bayplan": "batch"}, {"locality.bayplan": "numa-node"}
PLAIN = Sharing()
MEMBER = Sharing("[cpu_pools.batch]\nmin = 64", _JOIN, _JOIN, (64,))
GROWING = Sharing("[cpu_pools.batch]", _JOIN, {}, (2,), moves_others=True)
LOCAL = Sharing("", _NEAR, _NEAR, (62, 64))


def _entries(number: int, entries: dict[str, str]) -> bytes:
    return encode((number, encode([(1, key), (2, value)])) for key, value in entries.items())


def _bulk() -> bytes:
    """What all containers have alike: 40 variables, 15 mounts, and the kubelet's notes."""
    volumes = f"/var/lib/kubelet/pods/{uuid.UUID(int=0)}/volumes/kubernetes.io~configmap"
    options = [(4, option) for option in ("rbind", "rprivate", "ro")]
    mounts = (encode([(1, f"/data/{n}"), (2, "bind"), (3, f"{volumes}/{n}"), *options]) for n in range(15))
    variables = [f"SERVICE_{n}_PORT_443_TCP=tcp://10.96.0.{n}:443".encode() for n in range(40)]
    notes = {"hash": "5d1f2a6b", "restartCount": "0", "terminationMessagePath": "/dev/termination-log"}
    return (
        nri.Container(variables=variables).SerializeToString()
        + encode((_MOUNTS, mount) for mount in mounts)
        + _entries(_LABELS, {"io.kubernetes.container.name": "app", "io.kubernetes.pod.namespace": "bench"})
        + _entries(_ANNOTATIONS, {f"io.kubernetes.container.{key}": text for key, text in notes.items()})
    )


_BULK = _bulk()


def workload(serial: int, *, pinned: bool, annotations: Mapping[str, str] = {}) -> Workload:
    """A pod with one container. A shared one is Burstable, and small enough for 2,500 to fit."""
    sandbox, identifier = (hashlib.sha256(f"{kind}{serial}".encode()).hexdigest() for kind in "pc")
    uid = str(uuid.UUID(sandbox[:32]))
    pod = nri.Pod(id=sandbox, name=f"app-{serial}", uid=uid, namespace="bench")
    pod.labels.update({"app": "bench", "io.kubernetes.pod.name": pod.name, "io.kubernetes.pod.uid": uid})
    pod.annotations.update(
        {"kubernetes.io/config.source": "api", "kubernetes.io/config.seen": "2026-01-01T00:00:00.000000000Z"}
    )
    pod.annotations.update(annotations)
    pod.linux.cgroup_parent = SLICES["guaranteed" if pinned else "burstable"].format(uid.replace("-", "_"))
    pod.linux.totals.CopyFrom(resources(PINNED_CPUS if pinned else 0.02, 32 << 20))
    container = nri.Container.FromString(_BULK)
    container.id, container.pod_id, container.name = identifier, sandbox, "app"
    container.linux.resources.CopyFrom(pod.linux.totals)
    container.linux.cgroups_path = f"{pod.linux.cgroup_parent}:cri-containerd:{identifier}"
    return Workload(pod, container)
