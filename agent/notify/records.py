"""Stores notifications and their results, in a SQLite file of its own that outlives a reboot.

Each commit is synced, in a thread: an id that is forgotten after a power cut could run twice.
"""

import contextlib
import dataclasses
import os
import sqlite3
from collections.abc import Callable
from typing import TypeVar

import anyio

from agent.errors import SetupError
from agent.gen.rpc.bayplan.v1 import Notification, NotifierResult

FILE = "notifications.db"
# For each cause, so that no number of resizes can push a request's id out.
MOST_IDS, MOST_RESULTS = 10_000, 2_000

_SCHEMA = """
CREATE TABLE IF NOT EXISTS heads (serial INTEGER PRIMARY KEY, id TEXT UNIQUE, cause TEXT, body BLOB);
CREATE TABLE IF NOT EXISTS results (
    serial INTEGER, place INTEGER, cause TEXT, body BLOB, PRIMARY KEY (serial, place)
);
"""
# Whole notifications go, and never the newest.
_PRUNE = """
DELETE FROM {0} WHERE cause = :cause AND serial < :serial AND serial <= (
    SELECT serial FROM {0} WHERE cause = :cause ORDER BY serial DESC LIMIT 1 OFFSET :most
)
"""

Reply = TypeVar("Reply")


class Records:
    """Methods raise SetupError."""

    def __init__(self, state_dir: str) -> None:
        self._path = os.path.join(state_dir, FILE)
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def add(self, notification: Notification) -> None:
        """Fails for an id that is on record."""
        cause = notification.cause
        head = bytes(dataclasses.replace(notification, results=[]))
        bodies = [bytes(result) for result in notification.results]

        def write(database: sqlite3.Connection) -> None:
            row = notification.id, cause, head
            serial = database.execute("INSERT INTO heads VALUES (NULL, ?, ?, ?)", row).lastrowid
            rows = [(serial, position, cause, body) for position, body in enumerate(bodies)]
            database.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", rows)
            for table, most in ("heads", MOST_IDS), ("results", MOST_RESULTS):
                database.execute(_PRUNE.format(table), {"cause": cause, "serial": serial, "most": most})
            database.execute("DELETE FROM results WHERE serial NOT IN (SELECT serial FROM heads)")

        await self._transact(write)

    async def set_result(self, identifier: str, position: int, result: NotifierResult) -> None:
        update = (
            "UPDATE results SET body = ? WHERE place = ? AND serial = (SELECT serial FROM heads WHERE id = ?)"
        )
        await self._transact(lambda database: database.execute(update, (bytes(result), position, identifier)))

    async def latest(self, number: int, identifier: str = "") -> list[Notification]:
        """Oldest first."""

        def read(database: sqlite3.Connection) -> list[Notification]:
            heads = "SELECT serial, body FROM heads WHERE ? IN ('', id) ORDER BY serial DESC LIMIT ?"
            found = []
            for serial, head in reversed(database.execute(heads, (identifier, number)).fetchall()):
                each = Notification.parse(head)
                rows = database.execute("SELECT body FROM results WHERE serial = ? ORDER BY place", (serial,))
                each.results = [NotifierResult.parse(body) for (body,) in rows]
                each.finished = True
                each.expired = each.pods_matched > each.pods_skipped and not each.results
                found.append(each)
            return found

        return await self._transact(read)

    async def _transact(self, work: Callable[[sqlite3.Connection], Reply]) -> Reply:
        def run() -> Reply:
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            if not os.path.exists(self._path):  # containers' output is for root only
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            with contextlib.closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                database.executescript(f"PRAGMA synchronous = EXTRA; {_SCHEMA}")
                return work(database)

        try:
            return await anyio.to_thread.run_sync(run, limiter=self._one_at_a_time)
        except (OSError, sqlite3.Error, ValueError, EOFError) as error:
            raise SetupError(
                f"cannot use {self._path}: {error}; make room there, or remove it if it is damaged, "
                "which forgets the ids that were used"
            ) from None
