"""Reads a checkpoint from a copy, since even a reader's lock on the original could block the agent."""

import contextlib
import os
import shutil

from agent.state.database import Damaged, Database, Key

_ATTEMPTS = 5  # a copy is torn if the agent commits meanwhile


def read(path: str, scratch: str) -> tuple[int, dict[Key, str]]:
    """As `Database.read`. `scratch` is a folder that does not exist, neither before nor afterwards."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Damaged, OSError):
            return _read_once(path, scratch)
    return _read_once(path, scratch)


def _read_once(path: str, scratch: str) -> tuple[int, dict[Key, str]]:
    copy = os.path.join(scratch, "copy")
    os.mkdir(scratch, 0o700)
    try:
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        shutil.copyfile(path, copy)
        with contextlib.closing(Database(copy)) as database:
            return database.read()
    finally:
        shutil.rmtree(scratch)
