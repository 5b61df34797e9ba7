"""Looks for notification objects that this node has not dealt with.

Nearly every poll finds none. It then makes one request, and loads neither gRPC nor the agent.
"""

import contextlib
import fcntl
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from agent import files
from agent.cluster import kube
from agent.errors import SetupError
from agent.policy.config import Config

GROUP, PLURAL = "/apis/cluster.bayplan/v1alpha1", "bayplannotifications"
FOLLOW_SECONDS = 10.0  # for notifiers that still run. Later results are for the next poll.
_MAX_RUN_SECONDS = 60  # then the objects are listed again, so that a new one does not wait for many old ones
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_LONGEST_FAILURE = 2000

Metadata = Mapping[str, Any]


def poll(config: Config, say: Callable[[str], None]) -> None:
    """Raises SetupError, and stores that for the list of problems."""
    outcome = os.path.join(config.paths.run_dir, files.POLL_OUTCOME)
    folder = os.path.dirname(outcome)
    try:
        with (
            _locked(folder),
            _storing_failure(outcome),
            contextlib.closing(kube.Api(config.cluster.kubeconfig)) as api,
        ):
            _poll(config, api, os.path.join(folder, "done"), say)
    except OSError as error:
        raise SetupError(
            f"cannot write in {folder}: {error.strerror}; run this as root, with room there"
        ) from None


def in_turns(objects: Sequence[Metadata]) -> list[Metadata]:
    """The oldest of each namespace, then the second of each, and so on. One cannot hold up the others."""
    seen: Counter[str] = Counter()
    turns = []
    for each in sorted(objects, key=lambda each: each["creationTimestamp"]):
        seen[each["namespace"]] += 1
        turns.append((seen[each["namespace"]], each))
    return [each for _, each in sorted(turns, key=lambda turn: turn[0])]


def _poll(config: Config, api: kube.Api, done_file: str, say: Callable[[str], None]) -> None:
    listed = _list(api)
    # The file only saves requests. What has run is in the objects.
    done = set((files.read(done_file) or "").split()) & {each["uid"] for each in listed}
    if not (left := in_turns([each for each in listed if each["uid"] not in done])):
        return
    from agent.cluster.answers import Answers

    answers, failures, began = Answers(config, api, say), [], time.monotonic()
    pause = 1  # it doubles, since each look reads the whole object
    while True:
        running = []
        for each in left:
            if time.monotonic() > began + _MAX_RUN_SECONDS:
                break
            path = f"{GROUP}/namespaces/{each['namespace']}/{PLURAL}/{each['name']}"
            try:
                answer = answers.advance(path, each["uid"])
            except SetupError as error:
                failures.append(str(error))
                continue
            if answer is None:
                done.add(each["uid"])
            elif answer["state"] == "Running":
                running.append(each)
        if not running or time.monotonic() + pause > began + FOLLOW_SECONDS:
            break
        time.sleep(pause)
        left, pause = running, 2 * pause
    files.replace(done_file, "\n".join(done))
    if failures:
        raise SetupError(". ".join(dict.fromkeys(failures))[:_LONGEST_FAILURE])


def _list(api: kube.Api) -> list[Metadata]:
    """From the server's cache, and without the answers, which can be large."""
    try:
        found = api.call("GET", f"{GROUP}/{PLURAL}?resourceVersion=0", None, kube.JSON, _ONLY_METADATA)
    except kube.ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise SetupError(
            "the cluster does not know BayplanNotification; apply deploy/notification-crd.yaml, "
            "or set cluster.notifications = false"
        ) from None
    return [item["metadata"] for item in found["items"] or ()]


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """A second poll would take an object that the first is just starting for one whose record is lost."""
    os.makedirs(folder, mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _storing_failure(outcome: str) -> Iterator[None]:
    """In a file, since a call would start the agent."""
    try:
        yield
    except Exception as error:
        files.replace(
            outcome, str(error) if isinstance(error, SetupError) else f"it has met a bug: {error!r}"
        )
        raise
    files.replace(outcome, "")
