"""What bayplan-publish.service runs. It renews the heartbeat of a node at rest, or becomes the publisher.

The publisher's last round has left a record of all that it went by: files on the node, and objects on the API
server. While those are the same, another round would write nothing but the heartbeat. So this decides nothing
about health or problems, and needs no agent. It runs every minute, and imports little.
"""

import json
import marshal
import posix
import sys
import time

from agent import affinity
from agent.cluster import https
from agent.hooks import bypass, protocol, relay_control

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

# In the run directory.
DUE = "publish/due"  # exists after a change. bayplan-publish.path watches its folder.
RECORD = "publish/.rest"  # a hidden file does not start the publisher
TIME = "@TIME@"  # in the record's patch

_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
_PAUSES = (0.25, 0.25, 0.5, 1, 1, 2)  # systemd starts timers together, so the periodic check may be under way


def main(arguments: list[str]) -> int:
    """The arguments are the configuration, and the run and state directories."""
    affinity.keep_off_pinned_cpus()
    config, run_dir, state_dir = arguments
    if not renew(run_dir, state_dir):
        posix.execv(sys.executable, [sys.executable, "-I", "-m", "agent", "publish", "--config", config])
    return 0


def renew(run_dir: str, state_dir: str) -> bool:
    """False if a round is needed."""
    try:
        with open(f"{run_dir}/{RECORD}", "rb", buffering=0) as file:
            record = marshal.loads(file.readall())
        return _node_is_the_same(record, run_dir, state_dir) and _renew_if_the_same(record)
    except Exception:  # the round meets the same obstacle, and says what it is
        return False


def local_state(paths: "Iterable[str]", run_dir: str, state_dir: str) -> list[object]:
    switches = bypass.is_on(run_dir, state_dir), relay_control.is_connected(run_dir)
    return [*switches, *map(_stamp, paths)]


def versions(path: str, status: int, body: bytes) -> list[object]:
    """Of the objects in the answer to a GET. A list's own version follows the whole cluster."""
    if status != 200:
        return [status]
    objects = body.partition(b'"items"')[2] if "?" in path else body
    return [*sorted(rest.split(b'"', 2)[1] for rest in objects.split(b'"resourceVersion"')[1:])]


def node_state(node: "Any") -> list[object]:
    """All that a round reads of the Node, but for the condition. Its version changes with each heartbeat."""
    status = node.get("status", {})
    kubelet = status.get("nodeInfo", {}).get("kubeletVersion")
    counts = status.get("capacity"), status.get("allocatable")
    return [node["metadata"]["uid"], node["spec"].get("taints"), kubelet, *counts]


def _stamp(path: str) -> object:
    """An empty file counts as none, since each agent makes the checkpoint's log anew."""
    try:
        status = posix.stat(path)
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status.st_size else None


def _node_is_the_same(record: "Any", run_dir: str, state_dir: str) -> bool:
    for pause in *_PAUSES, 0:
        is_current = record["from"] <= time.time() < record["until"]
        if not is_current or posix.access(f"{run_dir}/{DUE}", posix.F_OK):
            return False
        is_unused = _agent_is_unused(run_dir)
        if local_state(record["files"], run_dir, state_dir) != record["local"]:
            return False
        if is_unused:
            return True
        time.sleep(pause)
    return False


def _agent_is_unused(run_dir: str) -> bool:
    """Whether both its sockets listen, and have no connection. A call would start the agent.

    A connection that no agent accepts stays listed. So one that cannot start shows once it is needed.
    """
    with open("/proc/net/unix", "rb", buffering=0) as file:
        listed = file.readall()
    names = protocol.SOCKET, protocol.CONTROL_SOCKET
    return all(listed.count(f" {run_dir}/{name}\n".encode()) == 1 for name in names)


def _renew_if_the_same(record: "Any") -> bool:
    server = https.Connection(**record["access"])
    try:
        for path, known in record["read"].items():
            accept = _ONLY_METADATA if "?" in path else "application/json"
            if versions(path, *server.call("GET", path, {"Accept": accept})) != known:
                return False
        path, content_type, patch = record["patch"]
        patch = patch.replace(TIME, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), 1)
        status, node = server.call("PATCH", path, {"Content-Type": content_type}, patch)
        return status == 200 and node_state(json.loads(node)) == record["node"]
    finally:
        server.close()
