"""What containers request of bayplan's extended resources. It imports only modules in C, for the relay.

No runtime passes extended resources on. But from 1.33, the kubelet writes them to its state files.
"""

from agent.hooks import fallback_io

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Requests = dict[str, dict[str, dict[str, str]]]  # amounts by pod's uid, container and resource

MARK = ".bayplan/"  # in the name of each of these resources
# The first gets a pod when it is admitted, without its plain init containers.
# The second gets each container just before its creation, which fails if that cannot be written.
_KUBELET_FILES = "allocated_pods_state", "actuated_pods_state"
_CONTAINERS = "ContainerResources"  # each pod has this key once
_WRONG_FILE = ValueError, LookupError, TypeError, AttributeError


def kubelet_files(kubelet_dir: str) -> list[str]:
    return [f"{kubelet_dir}/{name}" for name in _KUBELET_FILES]


def publisher_file(run_dir: str) -> str:
    """The same facts from the API server, as `Requests`. They come later, but whatever the kubelet writes."""
    return f"{run_dir}/publish/.requests"  # a hidden file does not start the publisher


class Reader:
    """Reads the files for each question, and parses one only if it has changed and the pod is concerned."""

    def __init__(self) -> None:
        self._parsed: dict[str, tuple[bytes, Requests]] = {}

    def of_pod(self, paths: list[str], uid: str) -> dict[str, dict[str, str]]:
        """By container. A pod's requests never change, so the files do not contradict each other."""
        found: dict[str, dict[str, str]] = {}
        for path in paths:
            data = _content(path)
            if MARK.encode() in _part_of(uid, data):
                found |= self._parse_once(path, data).get(uid, {})
        return found

    def read(self, path: str) -> "Requests":
        return self._parse_once(path, _content(path))

    def _parse_once(self, path: str, data: bytes) -> "Requests":
        if path not in self._parsed or self._parsed[path][0] != data:
            self._parsed[path] = data, _parse(data)
        return self._parsed[path][1]


def of_container(paths: list[str], uid: str, name: str) -> dict[str, str]:
    return Reader().of_pod(paths, uid).get(name, {})


def recorded_pods(paths: list[str]) -> set[str]:
    """The uids of all pods in these files, whatever they request."""
    return {uid for path in paths for uid in _parse(_content(path))}


def ours(amounts: "dict[str, Any]") -> dict[str, str]:
    return {name: str(amount) for name, amount in amounts.items() if MARK in name and amount != "0"}


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _part_of(uid: str, data: bytes) -> bytes:
    """At least that pod's entry. Most pods request nothing, and parsing a full node's file takes 1 ms."""
    rest = data.partition(uid.encode())[2] if uid else b""
    return b"".join(rest.split(_CONTAINERS.encode(), 2)[:2])


def _parse(data: bytes) -> "Requests":
    """Empty for a file in no known form."""
    try:
        pods: Any = fallback_io.parse_json(data.decode())
        if "checksum" in pods:
            pods = _from_kubelet(fallback_io.parse_json(pods["data"]))
        return {uid: {name: ours(amounts) for name, amounts in pod.items()} for uid, pod in pods.items()}
    except _WRONG_FILE:
        return {}


def _from_kubelet(state: "Any") -> "Requests":
    return {
        uid: {name: each.get("requests", {}) for name, each in (pod[_CONTAINERS] or {}).items()}
        for uid, pod in state["entries"].items()
    }
