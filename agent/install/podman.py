"""What has to change in Podman for a choice of doors. It has no daemon, so nothing restarts."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import tomlkit

from agent.doors.installed_doors import HOOKS, WRAPPER, Doors
from agent.install import hooks, programs, runtimes
from agent.install.edits import Edit
from agent.install.runtimes import Table, below

CONFIGS = (Path("/usr/share/containers/containers.conf"), Path("/etc/containers/containers.conf"))
DROP_IN = Path("/etc/containers/containers.conf.d/zz-bayplan.conf")  # the last file to name a runtime wins
SEARCH = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")  # Podman's order is not PATH's
_VIRTUAL = ("kata", "krun")  # their containers' threads are not the host's
_NOTE = "# Written by `bayplan install`. Change a runtime in its own file, then install again.\n\n"


def installed() -> bool:
    return bool(shutil.which("podman", path=programs.SEARCH))


def operator_tables() -> list[Table]:
    """The engine's table in each of the operator's files."""
    paths = (*CONFIGS, *sorted(DROP_IN.parent.glob("*.conf")))
    return [below(runtimes.load(path), "engine") for path in paths if path != DROP_IN]


def plan(doors: Doors, wrappers: programs.Programs) -> list[Edit]:
    if not installed():
        return [Edit(DROP_IN, None)]
    engines = operator_tables()
    folders = None
    for engine in engines:
        if (listed := engine.get("hooks_dir")) is not None:
            # An entry {append = true} adds the list to the one before.
            appends = any(isinstance(entry, dict) and entry.get("append") for entry in listed)
            earlier: list[str] = (folders or [str(hooks.FOLDER)]) if appends else []
            folders = earlier + _paths(listed)
    wrap = wrappers.wrap if WRAPPER in doors else lambda _: None
    extended = hooks.extended_dirs(folders or None) if HOOKS in doors else None
    return [
        Edit(DROP_IN, drop_in(engines, wrap, extended)),
        *hooks.drop_ins(wrappers.hook if HOOKS in doors else None, folders or None, "Podman"),
    ]


def drop_in(
    engines: Sequence[Table], wrap: Callable[[str], str | None], hooks_dir: list[str] | None = None
) -> str | None:
    """Keeps the runtimes' names, by which Podman knows what each can do and finds a container's again."""
    known = {name: [f"{folder}/{name}" for folder in SEARCH] for name in ("crun", "runc")}
    default = ""
    for engine in engines:
        known |= below(engine, "runtimes")
        default = engine.get("runtime", default)
    ours: Table = {"hooks_dir": hooks_dir} if hooks_dir else {}
    if os.path.isabs(default) and not _is_virtual(default) and (wrapper := wrap(default)):
        ours["runtime"] = wrapper
    for name, paths in sorted(known.items()):
        if _is_virtual(name):
            continue
        wrappers = (wrap(binary) for binary in (*paths, name))
        if wrapper := next(filter(None, wrappers), None):
            # Podman takes the first that exists, so it still works if the wrapper is deleted.
            ours.setdefault("runtimes", {})[name] = [wrapper, *(it for it in paths if it != wrapper)]
    return _NOTE + tomlkit.dumps({"engine": ours}) if ours else None


def _is_virtual(runtime: str) -> bool:
    return os.path.basename(runtime).startswith(_VIRTUAL)


def _paths(entries: Sequence[object]) -> list[str]:
    return [entry for entry in entries if isinstance(entry, str)]
