"""Follows the grants in the checkpoint. Asking the agent would start it, perhaps on the watched CPUs."""

import contextlib
import os
import shutil
import sqlite3

from agent.errors import SetupError
from agent.noise import target
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.state import checkpoint
from agent.state.database import Damaged, Database
from agent.topology.cpulist import Mask

_ATTEMPTS = 5  # a copy is torn if the agent commits meanwhile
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
        for _ in range(_ATTEMPTS):
            try:
                return self._read_copy()
            except (Damaged, OSError, sqlite3.Error) as error:
                why = str(error)
        raise SetupError(f"cannot read {self._path}: {why}; run `bayplan reconcile`, and try again")

    def _read_copy(self) -> Ledger:
        """Even a reader's lock on the original could block the agent."""
        copy = os.path.join(self._scratch, checkpoint.FILE)
        os.mkdir(self._scratch, 0o700)
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{self._path}-wal", f"{copy}-wal")
            shutil.copyfile(self._path, copy)
            with contextlib.closing(Database(copy)) as database:
                ledger, _ = checkpoint.decode(database.read()[1])
        finally:
            shutil.rmtree(self._scratch)
        return ledger


def _version(path: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size
