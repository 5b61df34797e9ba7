"""Where release 0.1.0's files are."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

RELEASED = Path(__file__).with_name("v0.1.0")


def copied(name, tmp_path):
    """A reader may write to its folder, so it gets a copy."""
    return shutil.copytree(RELEASED / name, tmp_path / "released")


def dump(database):
    """A SQLite file's format number, schema and rows, read without the product's code."""
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return connection.execute("PRAGMA user_version").fetchone(), list(connection.iterdump())
