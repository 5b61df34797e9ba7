"""Leaves a working node. Running it again, also from another environment, is an upgrade."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from agent import files
from agent.errors import counted
from agent.hooks.oci import bundles
from agent.install import containerd, crio, doors, edits, hooks, podman, runtimes, systemctl, templates
from agent.install.doors import HOOKS, NRI, WRAPPER, Doors
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.policy import config_files

UNITS = Path("/etc/systemd/system")
UDEV = Path("/etc/udev/rules.d")
COMMAND = Path("/usr/local/bin/bayplan")
SOCKETS = ("bayplan.socket", "bayplan-control.socket")
AGENT, RELAY = "bayplan.service", "bayplan-relay.service"

Say = Callable[[str], None]


def install(config: str, chosen: Doors, say: Say) -> None:
    paths = config_files.load(config).paths
    units = templates.units(config, paths)
    programs, runtime = Programs(paths), runtimes.running()
    with_restart, without = _plan(runtime, chosen, programs, say)
    scripts = programs.edits()

    Path(config).parent.joinpath("conf.d").mkdir(parents=True, exist_ok=True)
    os.makedirs(paths.state_dir, mode=0o700, exist_ok=True)
    edits.apply(scripts)
    _install_units(units)
    say(f"Installed {', '.join([*units, *(script.path.name for script in scripts)])}.")

    if runtime and with_restart:
        edits.apply_and_restart(runtime, with_restart)
        say(f"Changed {_listed(with_restart)} and restarted {runtime}. Containers kept running.")
    if without:
        edits.apply(without)
        say(f"Changed {_listed(without)}.")
    edits.apply([doors.record(chosen)])

    # The relay goes last, so that it serves until the other doors are open.
    if NRI in chosen:
        _start_relay(runtime, say)
    else:
        systemctl.run("disable", "--now", RELAY)
    if others := sorted(chosen - {NRI}):
        files.replace(os.path.join(paths.run_dir, bundles.MISSED), "")
        if runtime or podman.installed():
            say(f"bayplan is set up for the {' and the '.join(others)}. `bayplan status` shows its work.")
        else:
            say("Found no Podman and no running containerd or CRI-O. Install again once there is one.")


def _plan(runtime: str | None, chosen: Doors, programs: Programs, say: Say) -> tuple[list[Edit], list[Edit]]:
    """The edits for which the runtime has to restart, and the others."""
    with_restart: list[Edit] = []
    # Hooks that no reader claims below are left from an earlier choice.
    without = hooks.drop_ins(None, None, "")
    if runtime == runtimes.CONTAINERD:
        needed = chosen
        if chosen == {WRAPPER} and (older := containerd.unwrapped_pods()):
            needed |= {HOOKS}
            say(f"Hooks will serve {counted(older, 'pod')} from before the wrapper. Install again later.")
        with_restart = containerd.plan(runtimes.command(runtime), needed, programs)
    elif runtime:
        with_restart, watched = crio.plan(runtimes.command(runtime), chosen, programs)
        without += watched
    without += podman.plan(chosen, programs)
    return edits.needed(with_restart), edits.needed({edit.path: edit for edit in without}.values())


def _install_units(units: dict[str, str]) -> None:
    moved = any(files.read(str(UNITS / name)) not in (None, units[name].strip()) for name in SOCKETS)
    edits.apply(Edit(UNITS / name, text, 0o644) for name, text in units.items())
    # udev notices a new file by itself.
    edits.apply([Edit(UDEV / templates.RULES.name, templates.RULES.read_text(), 0o644)])
    _link_command()
    systemctl.run("enable", *SOCKETS)  # which reloads systemd too
    systemctl.run("stop", AGENT)  # the next event starts the new one
    systemctl.run("restart" if moved else "start", *SOCKETS)


def _start_relay(runtime: str | None, say: Say) -> None:
    systemctl.run("enable", RELAY)
    if runtime:
        systemctl.run("restart", RELAY)
        say("bayplan is connected to the runtime. `bayplan status` shows what it has decided.")
    else:
        systemctl.run("restart", "--no-block", RELAY)
        say("Neither containerd nor CRI-O is running. bayplan will connect once one runs with NRI on.")


def _link_command() -> None:
    script = Path(sys.executable).with_name("bayplan")
    if script.exists() and script != COMMAND and (COMMAND.is_symlink() or not COMMAND.exists()):
        COMMAND.unlink(missing_ok=True)
        COMMAND.symlink_to(script)


def _listed(changed: list[Edit]) -> str:
    return ", ".join(str(edit.path) for edit in changed)
