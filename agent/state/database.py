"""One copy of the checkpoint: a SQLite file with a digest that shows damage."""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Mapping

FORMAT = 1

Key = tuple[str, str]  # table and row

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS rows (kind TEXT, key TEXT, value TEXT, PRIMARY KEY (kind, key)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
"""
# SQLite does not notice a flipped bit in a value, or a lost row. This row holds a digest of all the others.
_DIGEST_ROW = ("", "seal")
_FEW_ROWS = 4  # rows that are written with a single statement


class Damaged(Exception):
    """The file cannot be trusted. The message says why."""


def digest(key: Key, value: str | None) -> int:
    """The digests of a file's rows are combined by exclusive or, so a commit need not read the others."""
    return 0 if value is None else zlib.crc32(f"{key[0]}\0{key[1]}\0{value}".encode())


def _is_write_protected(path: str) -> bool:
    """SQLite would read such a file, and then report a disk error for every commit."""
    with open(path, "rb", buffering=0) as file:
        return file.read(19)[18:] > b"\2"  # the header's write version


class Database:
    """Methods raise OSError or sqlite3.Error when the disk is at fault."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None

    def read(self) -> tuple[int, dict[Key, str]]:
        """The number of commits so far, and the rows."""
        if not os.path.exists(self.path):
            return 0, {}
        try:
            if self._connection is None and _is_write_protected(self.path):
                raise Damaged("its header forbids writing")
            connection = self._open()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise Damaged(f"its format {version} is from a later release")
            found = connection.execute("SELECT kind, key, value FROM rows") if version else ()
            rows = {(kind, key): value for kind, key, value in found}
            generation, left = map(int, rows.pop(_DIGEST_ROW, "0 0").split())
            for key, value in rows.items():
                left ^= digest(key, value)
        except (sqlite3.Error, ValueError, TypeError, AttributeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN")):
                raise
            raise Damaged(str(error)) from None
        if left or None in rows.values():  # a page that was cut short reads as rows of NULL
            raise Damaged("its rows do not match their digest")
        return generation, rows

    def commit(self, changes: Iterable[tuple[Key, str | None]], generation: int, all_digest: int) -> None:
        connection = self._open()
        rows = (*changes, (_DIGEST_ROW, f"{generation} {all_digest}"))
        parameters = [each for key, value in rows for each in (*key, value)]
        # Most events take this path. One statement is a transaction too.
        if len(rows) <= _FEW_ROWS and None not in parameters:
            connection.execute(
                f"REPLACE INTO rows VALUES (?, ?, ?){', (?, ?, ?)' * (len(rows) - 1)}", parameters
            )
            return
        with connection:
            connection.execute("BEGIN")
            for key, value in rows:
                if value is None:
                    connection.execute("DELETE FROM rows WHERE kind = ? AND key = ?", key)
                else:
                    connection.execute("REPLACE INTO rows VALUES (?, ?, ?)", (*key, value))

    def rewrite(self, rows: Mapping[Key, str], generation: int, all_digest: int) -> None:
        self.close()
        connection = self._open()
        connection.executescript(_SCHEMA)
        stale = [(key, None) for key in connection.execute("SELECT kind, key FROM rows") if key not in rows]
        self.commit([*stale, *rows.items()], generation, all_digest)

    def set_aside(self) -> str:
        """Keeps the latest damaged file for whoever wants to know what happened."""
        self.close()
        for suffix in "-wal", "-shm", "":
            with contextlib.suppress(FileNotFoundError):
                os.replace(self.path + suffix, f"{self.path}.damaged{suffix}")
        return f"{self.path}.damaged"

    def close(self) -> None:
        if self._connection:
            with contextlib.suppress(sqlite3.Error):
                self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            self._connection = sqlite3.connect(self.path, isolation_level=None, timeout=0.1)
            # A commit survives the agent's death without an fsync. Power loss ends the containers too.
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        return self._connection
