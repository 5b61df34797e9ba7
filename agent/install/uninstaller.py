"""Takes bayplan off a node whose containers run. It needs neither the agent nor a right configuration."""

import contextlib
import glob
import os
import re
import shutil
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agent import config_files
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.hooks.oci import bundles
from agent.install import (
    cleanup,
    containerd,
    containerd_files,
    containerd_text,
    crio,
    edits,
    hooks,
    installer,
    k3s,
    manifest,
    podman,
    restarting,
    runtimes,
    systemctl,
    templates,
    units,
    validator,
)
from agent.install.edits import Edit
from agent.install.installer import Say
from agent.install.manifest import Manifest
from agent.install.programs import Programs
from agent.install.runtimes import CONTAINERD, CRIO, below
from agent.policy.config import Paths

# Below the host's root: what else remembers a program's path, beside the bundles.
_MEMORIES = (
    "proc/[0-9]*/cmdline",
    "var/lib/containers/storage/db.sql",
    "var/lib/containers/storage/libpod/*.db",
)


class Plan(NamedTuple):
    theirs: dict[str, list[Edit]]  # by the runtime's unit
    restarts: list[str]
    programs: list[Edit]
    own: list[Edit]
    notes: list[str]


def uninstall(config: str, say: Say, *, purge: bool = False, dry_run: bool = False) -> None:
    last = manifest.load()
    paths = config_files.find_paths(last.config or config)
    paths = paths._replace(run_dir=last.run_dir or paths.run_dir, state_dir=last.state_dir or paths.state_dir)
    plan = _plan(last, paths)
    folders = [it for it in (installed_doors.RECORD.parent, Path(paths.state_dir)) if purge and it.exists()]
    purged = [folder for folder in folders if cleanup.is_only_ours(folder)]
    lines = [*_summary(plan, paths, diffs=dry_run), *(f"  remove {it} and all in it" for it in purged)]
    lines += [
        f"{it} stays, since it may hold more than bayplan's files." for it in folders if it not in purged
    ]
    if not lines:
        say("bayplan is not installed here.")
        return
    for line in (*lines, *plan.notes):
        say(line)
    if dry_run:
        say("Nothing was changed.")
        return
    _carry_out(plan, paths)
    if trouble := _withdraw(last.config or config):
        say(f"The cluster may still have this node's taint, condition and topology object: {trouble}")
    for folder in purged:
        shutil.rmtree(folder)
    edits.remove_if_empty(map(Path, last.folders))
    say("bayplan is uninstalled. Running containers keep their cpusets, and pinned ones stay free of quota.")


def _withdraw(config: str) -> str:
    """Returns what went wrong. A taint that stayed would keep new pods away for good."""
    try:
        loaded = config_files.Source(config).current()
    except SetupError:
        return ""
    if not loaded.cluster.kubeconfig:
        return ""
    from agent.cluster import publisher

    try:
        with publisher.connected(loaded, loaded.cluster.kubeconfig, lambda _: None) as work:
            work.withdraw()
    except SetupError as error:
        return f"{error}; `bayplan publish --withdraw` or kubectl removes them"
    return ""


def _plan(last: Manifest, paths: Paths) -> Plan:
    live = systemctl.is_running()
    active = [unit for unit in (CONTAINERD, CRIO) if live and systemctl.is_active(unit)]
    commands = {unit: runtimes.command(unit) if unit in active else [] for unit in (CONTAINERD, CRIO)}
    programs, notes, restored = Programs(paths), [], dict[Path, str | None]()
    main = containerd_files.main(commands[CONTAINERD])
    for path in {*containerd_files.read(main), *map(Path, last.originals)}:
        text, _, exact = last.original(path)
        restored[path] = text and containerd.withdrawn(path, text, programs)
        if not exact:
            notes.append(f"{path} has been edited since bayplan changed it, so only bayplan's changes go.")

    crios = crio.theirs(commands[CRIO])
    crio.check_not_required(crios)
    generated = k3s.configs(k3s.running() if live else None)
    for path, text in generated.items():
        checks = below(tomllib.loads(text), "plugins", containerd_text.NRI, validator.TABLE)
        if validator.lists_bayplan(checks, validator.CONTAINERD):
            raise SetupError(k3s.still_required(path))

    configured = str([restored, crios, generated, podman.theirs()]).encode()
    named = _programs_named([configured, *_memories(paths.host_root)])
    retired = programs.retired(lambda path: os.path.basename(path) in named)
    if kept := [str(edit.path) for edit in retired if edit.text]:
        notes.append(
            f"Containers or your configuration still name {', '.join(kept)}. These stay, and only pass "
            "calls on. Run `bayplan uninstall` again, or delete them, when that is over."
        )
    theirs = {
        CONTAINERD: edits.needed(Edit(path, text, theirs=True) for path, text in sorted(restored.items())),
        CRIO: edits.needed(crio.removals(commands[CRIO])),
    }
    restarts = [unit for unit in active if theirs[unit]]
    for unit in restarts:
        restarting.check_harmless(unit)
    # Without a receipt, these are all that this version would have made in the usual places.
    usual = [installer.UNITS / name for name in templates.units("", paths)]
    usual += [
        installer.UDEV / templates.RULES.name,
        podman.DROP_IN,
        *main.parent.glob(containerd.SPEC.format("*")),
    ]
    usual += [edit.path for edit in hooks.drop_ins(None, None, "")]
    elsewhere = {
        installer.COMMAND,
        installed_doors.RECORD,
        *(edit.path for edit in (*retired, *theirs[CRIO])),
    }
    own = [Edit(path, None) for path in sorted({*usual, *map(Path, last.files)} - elsewhere)]
    own += [
        Edit(installer.COMMAND, None, link=True),
        Edit(installed_doors.RECORD, None),
        Edit(manifest.path(), None),
    ]
    return Plan(theirs, restarts, edits.needed(retired), edits.needed(own), notes)


def _memories(root: str) -> Iterator[bytes]:
    folders = {*bundles.known_to_runtimes(root).values(), *map(str, containerd.BUNDLES.glob("*"))}
    names = [f"{folder}/{name}" for folder in folders for name in ("runtime", "options.json", "config.json")]
    for name in (
        *names,
        *(it for pattern in _MEMORIES for it in glob.glob(os.path.join(glob.escape(root), pattern))),
    ):
        with contextlib.suppress(OSError):
            yield Path(name).read_bytes()


def _programs_named(texts: Iterable[bytes]) -> set[str]:
    return {
        name.decode() for text in texts for name in re.findall(rb"bayplan-(?:hook|runtime[\w.+-]*)", text)
    }


def _summary(plan: Plan, paths: Paths, *, diffs: bool) -> Iterator[str]:
    for unit, changes in plan.theirs.items():
        if changes:
            yield f"The configuration of {unit}:"
        for edit in changes:
            yield from edits.described(edit, diff=diffs or edit.theirs)
        if unit in plan.restarts:
            yield f"  restart {unit}, which leaves containers running"
    if records := cleanup.pending(paths):
        yield f"The host's settings to put back: {', '.join(sorted({it.kind for it in records.values()}))}"
    for path, record in records.items() if diffs else ():
        yield f"  {path}: {record.value!r} becomes {record.before!r}"
    if plan.programs or plan.own:
        yield "bayplan's own files, after stopping its units:"
    for edit in (*plan.programs, *plan.own):
        yield from edits.described(edit, diff=False)


def _carry_out(plan: Plan, paths: Paths) -> None:
    # The runtimes let go first. If one fails at that, bayplan goes on serving it.
    with edits.or_else(undo := contextlib.ExitStack()):
        for unit, changes in plan.theirs.items():
            if restart := restarting.Restart(unit, paths) if unit in plan.restarts else None:
                undo.callback(restart.again)
            undo.callback(edits.apply, edits.inverse(changes))
            edits.apply(changes)
            if restart:
                restart.run()
    # No hook may be left without its program, nor a program without its agent.
    edits.apply(edit for edit in plan.own if edit.path.match("bayplan-*.json") or edit.path == podman.DROP_IN)
    edits.apply(plan.programs)
    names = units.among((edit.path for edit in plan.own), installer.UNITS)
    units.retire(names)
    cleanup.clear(paths)
    edits.apply(plan.own)
    if names and systemctl.is_running():
        systemctl.run("daemon-reload")
        with contextlib.suppress(SetupError):  # none has failed
            systemctl.run("reset-failed", *names)
