"""Puts the host back from the undo records, and clears the agent's files. It needs no working agent."""

import contextlib
import fcntl
import shutil
from pathlib import Path

from agent.errors import SetupError
from agent.host import kernel
from agent.policy.config import Paths
from agent.state import undo
from agent.state.undo import Record, Undo

# A pinned container keeps its CPUs, and a quota would throttle it on them. These end with their pods.
_KEPT = ("pod quotas", "containers' own", "announced")
# These go out of date while bayplan is not installed, and a later installation would act on them.
_DECISIONS = ("checkpoint.db*", "fallback.json", "bypass", "publishing")
# Running containers mount files from `containers`. The sockets in `plugins` belong to other programs.
_IN_USE = ("containers", "plugins")


def pending(paths: Paths) -> dict[str, Record]:
    """What `clear` would put back."""
    records = Undo(paths.run_dir, kernel.boot_id(paths.host_root)).records
    return {path: it for path, it in records.items() if it.kind not in _KEPT and it.value is not None}


def clear(paths: Paths) -> None:
    """With the agent stopped. Raises SetupError, and keeps the records, if something cannot be put back."""
    run_dir = Path(paths.run_dir)
    _check_no_agent(run_dir / "agent.lock")
    if (run_dir / undo.FILE).exists() and (failures := _put_back(paths)):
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


def _put_back(paths: Paths) -> list[str]:
    """As the agent does when the last grant has gone."""
    from agent.engine.host_tuning import HostTuner
    from agent.placement.ledger import Ledger
    from agent.placement.pools import Pools
    from agent.topology import sysfs

    effects = HostTuner(paths.host_root, paths.run_dir, kernel.boot_id(paths.host_root))
    records, real = effects.undo, paths.host_root == "/"
    kept = [path for path, record in records.records.items() if record.kind in _KEPT]
    failures = _tell_systemd(records, kept) if real else []
    records.write(dict.fromkeys(kept))
    effects.apply(Pools.of(sysfs.read(paths.host_root), 0), Ledger(), thorough=True)
    # The agent starts its timer after a failure, and that unit is on its way out.
    records.write(dict.fromkeys(records.of("timer")))
    return [
        *failures,
        *effects.failures.values(),
        *(_tell_systemd(records, [*records.records]) if real else ()),
    ]


def _tell_systemd(records: Undo, paths: list[str]) -> list[str]:
    from agent.host import attributes
    from agent.install import systemctl

    failures = []
    for path, record in attributes.unsettled(records).items():
        try:
            if path in paths and systemctl.is_running():
                attributes.tell_systemd(path, record)
                attributes.settle(records, path, record)
        except OSError as error:
            failures.append(f"systemd has not been told of {path}: {error}")
    return failures
