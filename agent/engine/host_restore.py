"""Puts the host back from the undo records, for `bayplan uninstall`. It needs no checkpoint."""

from collections.abc import Callable, Collection

from agent.cgroups import quotas
from agent.cgroups.tree import Tree
from agent.engine.host_tuning import OWN_FILES, HostTuner
from agent.host import attributes, kernel
from agent.host.writer import HostWriter
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.policy.config import Paths
from agent.state.undo import Record, Undo
from agent.topology import sysfs

# A pinned container keeps its CPUs, and a quota would throttle it on them. These end with their pods.
_KEPT = (quotas.OF_PODS.name, OWN_FILES.name, attributes.ANNOUNCED)


def pending(paths: Paths) -> dict[str, Record]:
    """What `restore_host` would put back."""
    records = Undo(paths.run_dir, kernel.boot_id(paths.host_root)).records
    return {path: it for path, it in records.items() if it.kind not in _KEPT and it.value is not None}


def restore_host(paths: Paths, *, systemd_runs: Callable[[], bool]) -> list[str]:
    """With the agent stopped, does what it does when the last grant has gone. Returns the failures."""
    root = paths.host_root
    undo = Undo(paths.run_dir, kernel.boot_id(root))
    writer, tell_systemd = HostWriter(undo, root), root == "/" and systemd_runs()
    kept = [path for path, record in undo.records.items() if record.kind in _KEPT]
    failures = _tell_systemd(writer, kept) if tell_systemd else []
    undo.write(dict.fromkeys(kept))
    tuner, empty = HostTuner(Tree(root), writer, paths.run_dir, on_repair=lambda _: None), Ledger()
    tuner.apply(empty.plan(Pools.of(sysfs.read(root), 0)), empty, verify=True)
    failures += tuner.failures.values()
    return failures + _tell_systemd(writer, list(undo.records)) if tell_systemd else failures


def _tell_systemd(writer: HostWriter, paths: Collection[str]) -> list[str]:
    failures = []
    for path, record in attributes.unknown_to_systemd(writer.undo).items():
        try:
            if path in paths:
                attributes.tell_systemd(writer, path, record)
                attributes.note_systemd_told(writer, path, record)
        except OSError as error:
            failures.append(f"systemd has not been told of {path}: {error}")
    return failures
