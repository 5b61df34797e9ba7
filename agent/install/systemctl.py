"""Runs systemctl."""

import os
import subprocess

from agent.errors import SetupError

_TIMEOUT = 600  # CRI-O's unit has no limit of its own


def is_running() -> bool:
    return os.path.isdir("/run/systemd/system")


def run(*arguments: str) -> str:
    words = ["systemctl", *arguments]
    try:
        done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise SetupError(f"`{' '.join(words)}` has not finished in {_TIMEOUT} s") from None
    if done.returncode:
        raise SetupError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


def show(unit: str, name: str) -> str:
    return run("show", "--value", "--property", name, unit).strip()


def is_active(unit: str) -> bool:
    return show(unit, "ActiveState") == "active"


def states(*units: str) -> list[str]:
    return run("show", "--value", "--property", "ActiveState", *units).split()
