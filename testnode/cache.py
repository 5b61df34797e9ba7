"""Folders that are built once and named after their recipe."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from testnode.host import say


def directory() -> Path:
    path = Path(os.environ.get("BAYPLAN_NODE_CACHE") or Path.home() / ".cache/bayplan").resolve()
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    return path


def cached(name: str, recipe: object, fill: Callable[[Path], None]) -> Path:
    """Return the folder for this recipe. It gets its name only once `fill` has finished."""
    final = directory() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    with (directory() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not final.exists():
            partial = directory() / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            say(f"building {name}")
            started = time.monotonic()
            fill(partial)
            partial.rename(final)
            say(f"built {name} in {time.monotonic() - started:.0f} s")
    return final
