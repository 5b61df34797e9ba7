"""What the publisher writes on its node."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from agent import files
from agent.cluster.events import Sent
from agent.cluster.pods import ApiPod
from agent.errors import SetupError
from agent.hooks import resource_requests
from agent.host import kubelet
from agent.policy.config import Paths
from agent.state import codec

# In this place whatever the kubelet's --root-dir.
_DEVICE_PLUGINS = "/var/lib/kubelet/device-plugins"


class Memo(NamedTuple):
    """It only saves requests. Without it, the next run writes the current Events again."""

    node_uid: str = ""
    events: Mapping[str, Sent] = {}  # by digest
    counted_for: str = ""  # the digest of all that the extended resources were last worked out from
    resources_forbidden: float = 0  # when


def load_memo(paths: Paths, node_uid: str) -> Memo:
    with contextlib.suppress(*codec.ERRORS):
        found: Memo = codec.decoder(Memo)(json.loads(files.read(_memo_file(paths)) or ""))
        if found.node_uid == node_uid:
            return found
    return Memo(node_uid)


def save_memo(paths: Paths, memo: Memo) -> None:
    _write(_memo_file(paths), codec.encode(memo))


def save_requests(paths: Paths, pods: Sequence[ApiPod]) -> None:
    requests = {pod.uid: pod.requests for pod in pods if pod.requests and not pod.ended}
    _write(resource_requests.publisher_file(paths.run_dir), requests)


def guard_resources(paths: Paths) -> None:
    """A kubelet that finds this folder empty sets all extended resources to zero, and then ends their pods.

    It empties the folder itself for a moment at each start, but leaves folders in it alone.
    """
    with _explaining(guard_folder(paths)), contextlib.suppress(FileExistsError, FileNotFoundError):
        os.mkdir(guard_folder(paths), 0o700)


def remove_guard(paths: Paths) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(guard_folder(paths))


def remove_all(paths: Paths) -> None:
    remove_guard(paths)
    for path in _memo_file(paths), resource_requests.publisher_file(paths.run_dir):
        with contextlib.suppress(OSError):
            os.unlink(path)


def guard_folder(paths: Paths) -> str:
    return kubelet.below(paths.host_root, f"{_DEVICE_PLUGINS}/bayplan")


def _memo_file(paths: Paths) -> str:
    return os.path.join(paths.run_dir, "publish", ".memo")  # a hidden file does not start the publisher


def _write(path: str, content: object) -> None:
    text = json.dumps(content)
    if (files.read(path) or "{}") != text:
        with _explaining(path):
            files.replace(path, text)


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "make room there, or run `bayplan install` again"
        raise SetupError(f"cannot write {path}: {error.strerror}; {remedy}") from None
