"""When the dry run has to look for running containers that would be refused at their next restart."""

import contextlib
import os
import time
import zlib
from collections.abc import Sequence

from agent import files
from agent.engine.core import Engine
from agent.problem import Problem

_DAY = 24 * 3600
_NO_DEVICES = "pts", "shm", "mqueue", "hugepages"  # folders in /dev that change all the time


class RestartNeed:
    def __init__(self, engine: Engine) -> None:
        self._view, self._maintenance = engine.view, engine.maintenance
        self._file = os.path.join(engine.view.paths.run_dir, files.LAST_DRY_RUN)
        self.requested = False
        self.digest = ""  # of what the last periodic check has seen

    def needed(self) -> bool:
        paths = self._view.paths
        has_runtime = paths.host_root == "/" or paths.cri_socket  # else the running system is left alone
        if not (has_runtime and self._view.ledger.node_state.synchronized):
            return False
        return self.requested or self._maintenance.restart_check_is_outdated

    def request_if_changed(self, problems: Sequence[Problem]) -> None:
        """For the periodic check. What the digest lacks, such as fs.nr_open, is found within a day."""
        view = self._view
        grants = view.ledger.grants.rows.values()
        uses_devices = view.config.device_pools or any(grant.devices for grant in grants)
        seen = (
            sorted((grant.id, grant.cpus, grant.request.size) for grant in grants),
            sorted((str(each.reason), each.container) for each in problems),
            _device_folders(view.paths.host_root) if uses_devices else (),
            time.monotonic() // _DAY,
        )
        self.digest = str(zlib.crc32(ascii(seen).encode()))
        if self._maintenance.restart_check_found_any or files.read(self._file) != self.digest:
            self.requested = True

    def note_run(self, digest: str) -> None:
        """With the digest from before that run."""
        if digest and files.read(self._file) != digest:
            with contextlib.suppress(OSError):  # then the next check has another run
                files.replace(self._file, digest)


def _device_folders(root: str) -> list[int]:
    """When each has last gained or lost an entry. udev keeps a link to every device in `char` or `block`."""
    times = []
    with contextlib.suppress(OSError), os.scandir(top := os.path.join(root, "dev")) as entries:
        folders = [
            it.path for it in entries if it.is_dir(follow_symlinks=False) and it.name not in _NO_DEVICES
        ]
        times = [os.stat(folder).st_ctime_ns for folder in (top, *folders)]
    return sorted(times)
