"""What has to change in CRI-O for a choice of doors."""

from collections.abc import Callable, Sequence
from pathlib import Path

import tomlkit

from agent.install import hooks, runtimes
from agent.install.doors import HOOKS, NRI, WRAPPER, Doors
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.install.runtimes import Table, below

CONFIG, FOLDER = "/etc/crio/crio.conf", "/etc/crio/crio.conf.d"
_NRI = "90-bayplan.conf"
_WRAPPERS = "zz-bayplan.conf"  # the last file to name a runtime wins
_NOTE = "# Written by `bayplan install`. Change a runtime in its own file, then install again.\n\n"


def plan(command: list[str], doors: Doors, programs: Programs) -> tuple[list[Edit], list[Edit]]:
    """The edits that need a restart, and those that CRI-O notices by itself."""
    dump = runtimes.dump(command[0], "status", "config")
    folder = Path(runtimes.option(command, "-d", "--config-dir") or FOLDER)
    texts: dict[str, str | None] = {_WRAPPERS: None}
    if WRAPPER in doors:
        main = Path(runtimes.option(command, "-c", "--config") or CONFIG)
        others = [runtimes.load(it) for it in (main, *sorted(folder.rglob("*"))) if it.name != _WRAPPERS]
        texts[_WRAPPERS] = drop_in(dump, others, programs.wrap)
    if NRI not in doors:
        texts[_NRI] = None
    elif not below(dump, "crio", "nri").get("enable_nri"):
        texts[_NRI] = "[crio.nri]\nenable_nri = true\n"
    # CRI-O reads every file in the folder, whatever its name.
    edits = [Edit(folder / name, text, draft=folder.with_name(f".{name}")) for name, text in texts.items()]
    folders = below(dump, "crio", "runtime").get("hooks_dir")
    return edits, hooks.drop_ins(programs.hook if HOOKS in doors else None, folders, "CRI-O")


def drop_in(dump: Table, files: Sequence[Table], wrap: Callable[[str], str | None]) -> str | None:
    """Repeats each runtime's whole table, because a drop-in replaces it.

    The tables come from the operator's files, since the running configuration shows the last drop-in's copy.
    Only a built-in runtime is in no file.
    """
    running = below(dump, "crio", "runtime", "runtimes")
    tables: dict[str, Table] = {
        # Some versions print a computed field too, under its name in Go.
        name: {key: value for key, value in running[name].items() if key.islower()}
        for name in ("crun", "runc")
        if name in running
    }
    for file in files:
        tables |= below(file, "crio", "runtime", "runtimes")
    wrapped = {
        name: {**table, "runtime_path": wrapper}
        for name, table in sorted(tables.items())
        if table.get("runtime_type", "") in ("", "oci")
        and not table.get("inherit_default_runtime")
        and (wrapper := wrap(table.get("runtime_path") or name))
    }
    return _NOTE + tomlkit.dumps({"crio": {"runtime": {"runtimes": wrapped}}}) if wrapped else None
