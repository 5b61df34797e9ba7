"""Removes bayplan while containers run. It needs neither the agent nor a valid configuration."""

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
from agent.engine import host_restore
from agent.errors import SetupError
from agent.hooks.oci import bundles
from agent.install import (
    cleanup,
    command_link,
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
from agent.listing import gpus_at_risk
from agent.policy.config import Paths

# Files below the host's root that can name a wrapper or the hook, besides the bundles.
_REFERRING_FILES = (
    "proc/[0-9]*/cmdline",
    "var/lib/containers/storage/db.sql",
    "var/lib/containers/storage/libpod/*.db",
)


class Plan(NamedTuple):
    runtime_edits: dict[str, list[Edit]]  # by the runtime's unit
    restarts: list[str]
    programs: list[Edit]
    own: list[Edit]
    notes: list[str]


def uninstall(config: str, say: Say, *, purge: bool = False, dry_run: bool = False) -> None:
    installed = manifest.load()
    paths = config_files.find_paths(installed.config or config)
    paths = paths._replace(
        run_dir=installed.run_dir or paths.run_dir, state_dir=installed.state_dir or paths.state_dir
    )
    plan = _plan(installed, paths)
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
    _execute(plan, paths)
    if failure := _withdraw(installed.config or config):
        say(f"The cluster may still have what this node has published: {failure}")
    for folder in purged:
        shutil.rmtree(folder)
    edits.remove_if_empty(map(Path, installed.folders))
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


def _plan(installed: Manifest, paths: Paths) -> Plan:
    has_systemd = systemctl.is_running()
    active = [unit for unit in (CONTAINERD, CRIO) if has_systemd and systemctl.is_active(unit)]
    commands = {unit: runtimes.command(unit) if unit in active else [] for unit in (CONTAINERD, CRIO)}
    programs, notes, restored = Programs(paths), [], dict[Path, str | None]()
    main = containerd_files.main(commands[CONTAINERD])
    for path in {*containerd_files.read(main), *map(Path, installed.originals)}:
        text, _, exact = installed.original(path)
        restored[path] = text and containerd.without_bayplan(path, text, programs)
        if not exact:
            notes.append(f"{path} has been edited since bayplan changed it, so only bayplan's changes go.")

    crio_files = crio.operator_files(commands[CRIO])
    crio.check_not_required(crio_files)
    generated = k3s.configs(k3s.running() if has_systemd else None)
    for path, text in generated.items():
        validation = below(tomllib.loads(text), "plugins", containerd_text.NRI, validator.TABLE)
        if validator.lists_bayplan(validation, validator.CONTAINERD):
            raise SetupError(k3s.still_required(path))

    configured = str([restored, crio_files, generated, podman.operator_tables()]).encode()
    named = _programs_named([configured, *_referring_texts(paths.host_root)])
    program_edits = programs.removals(lambda path: os.path.basename(path) in named)
    if kept := [str(edit.path) for edit in program_edits if edit.text]:
        notes.append(
            f"Containers or your configuration still name {', '.join(kept)}. These stay, and only pass "
            "calls on. Run `bayplan uninstall` again, or delete them, when that is over."
        )
    if frozen := installed.read_only_files():
        notes.append(
            f"{', '.join(frozen)} cannot be removed from a read-only file system. They change no container. "
            "Run `bayplan uninstall` again, or delete them, once it is writable."
        )
    runtime_edits = {
        CONTAINERD: edits.needed(
            Edit(path, text, operator_file=True) for path, text in sorted(restored.items())
        ),
        CRIO: edits.needed(crio.removals(commands[CRIO])),
    }
    restarts = [unit for unit in active if runtime_edits[unit]]
    for unit in restarts:
        restarting.check_containers_survive(unit)
    # Without a manifest, these are all that this version would have made in the usual places.
    usual = [installer.UNITS / name for name in templates.units("", paths)]
    usual += [
        installer.UDEV / templates.RULES.name,
        podman.DROP_IN,
        *main.parent.glob(containerd.SPEC.format("*")),
    ]
    usual += [edit.path for edit in hooks.drop_ins(None, None, "")]
    elsewhere = {
        *map(Path, frozen),
        *command_link.places(),
        installed_doors.RECORD,
        *(edit.path for edit in (*program_edits, *runtime_edits[CRIO])),
    }
    own = [Edit(path, None) for path in sorted({*usual, *map(Path, installed.files)} - elsewhere)]
    own += [
        *command_link.removals(),
        Edit(installed_doors.RECORD, None),
        Edit(manifest.path(), None),
    ]
    return Plan(runtime_edits, restarts, edits.needed(program_edits), edits.needed(own), notes)


def _referring_texts(root: str) -> Iterator[bytes]:
    """The contents of the files in which runtimes remember a container's programs."""
    folders = {*bundles.known_to_runtimes(root).values(), *map(str, containerd.BUNDLES.glob("*"))}
    names = [f"{folder}/{name}" for folder in folders for name in ("runtime", "options.json", "config.json")]
    for pattern in _REFERRING_FILES:
        names += glob.glob(os.path.join(glob.escape(root), pattern))
    for name in names:
        with contextlib.suppress(OSError):
            yield Path(name).read_bytes()


def _programs_named(texts: Iterable[bytes]) -> set[str]:
    return {
        name.decode() for text in texts for name in re.findall(rb"bayplan-(?:hook|runtime[\w.+-]*)", text)
    }


def _summary(plan: Plan, paths: Paths, *, diffs: bool) -> Iterator[str]:
    for unit, changes in plan.runtime_edits.items():
        if changes:
            yield f"The configuration of {unit}:"
        for edit in changes:
            yield from edits.described(edit, diff=diffs or edit.operator_file)
        if unit in plan.restarts:
            yield f"  restart {unit}, which leaves containers running"
    if records := host_restore.pending(paths):
        yield f"The host's settings to put back: {', '.join(sorted({it.kind for it in records.values()}))}"
    if diffs:
        for path, record in records.items():
            yield f"  {path}: {record.value!r} becomes {record.before!r}"
    if plan.programs or plan.own:
        yield "bayplan's own files, after stopping its units:"
    for edit in (*plan.programs, *plan.own):
        yield from edits.described(edit, diff=False)


def _execute(plan: Plan, paths: Paths) -> None:
    # The runtimes are changed first. If one fails to restart, bayplan goes on serving it.
    undo = contextlib.ExitStack()
    with edits.undone_on_failure(undo):
        for unit, changes in plan.runtime_edits.items():
            restart = restarting.Restart(unit, paths) if unit in plan.restarts else None
            if restart:
                undo.callback(restart.again)
            undo.callback(edits.apply, edits.inverse(changes))
            edits.apply(changes)
            if restart:
                restart.run()
    # No hook may be left without its program, nor a program without its agent.
    edits.apply(edit for edit in plan.own if edit.path.match("bayplan-*.json") or edit.path == podman.DROP_IN)
    edits.apply(plan.programs)
    names = units.among((edit.path for edit in plan.own), installer.UNITS)
    units.stop_and_disable(names)
    if names:
        units.remove_slice(paths.host_root)
    cleanup.clear(paths)
    edits.apply(plan.own)
    if names and systemctl.is_running():
        # Without a reload, systemd only remembers some stopped units for longer.
        if not gpus_at_risk.lost_at_reload(paths.host_root):
            systemctl.run("daemon-reload")
        with contextlib.suppress(SetupError):  # none has failed
            systemctl.run("reset-failed", *names)
