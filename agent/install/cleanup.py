"""Puts the host back from the undo records, and clears the agent's files. It needs no working agent."""

import contextlib
import fcntl
import shutil
from pathlib import Path

from agent.engine import host_restore
from agent.errors import SetupError
from agent.install import systemctl
from agent.policy.config import Paths
from agent.state import undo

# These go out of date while bayplan is not installed, and a later installation would act on them.
_DECISIONS = ("checkpoint.db*", "fallback.json", "bypass", "publishing")
# Running containers mount files from `containers`. The sockets in `plugins` belong to other programs.
_IN_USE = ("containers", "plugins")


def clear(paths: Paths) -> None:
    """With the agent stopped. Raises SetupError, and keeps the records, if something cannot be put back."""
    run_dir = Path(paths.run_dir)
    _check_no_agent(run_dir / "agent.lock")
    if (run_dir / undo.FILE).exists():
        failures = host_restore.restore_host(paths, systemd_runs=systemctl.is_running)
        if failures:
            raise SetupError(f"{'; '.join(failures)}; run `bayplan uninstall` again, or reboot")
    for folder in run_dir, Path(paths.state_dir):
        for pattern in *_DECISIONS, undo.FILE:
            for file in folder.glob(pattern):
                file.unlink()
    Path(paths.metrics).unlink(missing_ok=True)  # or node_exporter would serve it for ever
    if is_only_ours(run_dir):
        for entry in run_dir.glob("*"):
            if not entry.is_dir():
                entry.unlink()
            elif entry.name not in _IN_USE or not any(entry.iterdir()):
                shutil.rmtree(entry)
        with contextlib.suppress(OSError):
            run_dir.rmdir()


def is_only_ours(folder: Path) -> bool:
    """The configuration may name a folder that holds other things too."""
    return "bayplan" in folder.name


def _check_no_agent(lock: Path) -> None:
    with contextlib.suppress(FileNotFoundError), lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                "an agent runs outside systemd; stop `bayplan serve` and run this again"
            ) from None
