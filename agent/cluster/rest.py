"""Writes the record by which `heartbeat.py` knows that the node is still at rest."""

import contextlib
import json
import marshal
import os
import time
from collections.abc import Mapping
from typing import Any

from agent import config_files, files
from agent.cluster import heartbeat, kube, local_files
from agent.policy.config import Config
from agent.state import checkpoint, transaction

LONGEST_SECONDS = 6 * 3600  # between two rounds, for whatever the record does not cover


class Record:
    """Make it before the round reads anything, so that a change during the round counts as a later one."""

    def __init__(self, config: Config, main_file: str, api: kube.Api) -> None:
        self._paths, self._api = config.paths, api
        self._from = time.time()
        self._files = _sources(config, main_file)
        self._local = heartbeat.local_state(self._files, config.paths.run_dir, config.paths.state_dir)
        api.read.clear()

    def save(self, node: Any, condition: Mapping[str, str], until: float) -> None:
        """`node` is as the round has read it. Without a record, the next run is a round too."""
        if not self._api.access or until <= time.time():
            return
        path = f"/api/v1/nodes/{node['metadata']['name']}"
        # The time comes first, since a pod can bring any text into the message.
        renewed = {"lastHeartbeatTime": "", **condition} | {"lastHeartbeatTime": heartbeat.TIME}
        record = {
            "from": self._from,
            "until": min(until, self._from + LONGEST_SECONDS),
            "files": self._files,
            "local": self._local,
            "access": self._api.access,
            "read": {each: versions for each, versions in self._api.read.items() if each != path},
            "node": heartbeat.node_state(node),
            "patch": (f"{path}/status", kube.STRATEGIC, json.dumps({"status": {"conditions": [renewed]}})),
        }
        file = os.path.join(self._paths.run_dir, heartbeat.RECORD)
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(file), mode=0o700, exist_ok=True)
            # It may hold the credentials. One that is cut short cannot be read.
            with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
                marshal.dump(record, stream)


def forget(config: Config) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(config.paths.run_dir, heartbeat.RECORD))


def _sources(config: Config, main_file: str) -> list[str]:
    """The files that change when anything does that the agent would tell the publisher.

    The periodic check writes the problems, which have a digest of the machine too, and the dry run's digest,
    which covers the devices.
    """
    run_dir, drop_ins = config.paths.run_dir, config_files.drop_ins(main_file)
    of_mode = transaction.observing_dir(run_dir) if config.agent.mode == "observe" else run_dir
    return [
        *(main_file, drop_ins, *(os.path.join(drop_ins, name) for name in files.names(drop_ins))),
        *(
            os.path.join(of_mode, name)
            for name in (checkpoint.FILE, f"{checkpoint.FILE}-wal", "problems.json")
        ),
        os.path.join(run_dir, files.LAST_DRY_RUN),
        config.cluster.kubeconfig,
        files.INSTALLED_DOORS,
        local_files.guard_folder(config.paths),
        heartbeat.__file__,  # an upgrade
    ]
