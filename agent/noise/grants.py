"""Follows the grants in the checkpoint. Asking the agent would start it, perhaps on the watched CPUs."""

import os
import sqlite3

from agent.errors import SetupError
from agent.noise import target
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.state import checkpoint, copies
from agent.state.database import Damaged
from agent.topology.cpulist import Mask

_SUFFIXES = "", "-wal"


class Grants:
    def __init__(self, run_dir: str, scratch: str) -> None:
        self.rows: list[Grant] = []
        self.pooled: Mask = 0  # the CPUs of named pools
        self.owners: dict[str, target.Owner] = {}  # also of the containers that have ended since the start
        self._path, self._scratch = os.path.join(run_dir, checkpoint.FILE), scratch
        self._version: object = None

    def refresh(self) -> bool:
        """Whether they may have changed. Raises SetupError."""
        version = [_version(self._path + suffix) for suffix in _SUFFIXES]
        if version == self._version:
            return False
        ledger = self._read() if any(version) else Ledger()
        self.rows, self.pooled = list(ledger.grants.rows.values()), ledger.named_pools.taken
        self.owners |= target.owners(self.rows)
        self._version = version
        return True

    def _read(self) -> Ledger:
        try:
            _, rows = copies.read(self._path, self._scratch)
        except (Damaged, OSError, sqlite3.Error) as error:
            remedy = "run `bayplan reconcile`, and try again"
            raise SetupError(f"cannot read {self._path}: {error}; {remedy}") from None
        return checkpoint.decode(rows)[0]


def _version(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size
