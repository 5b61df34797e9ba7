"""Leaves a working node. Running it again, also from another environment, is an upgrade."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from agent import files
from agent.errors import SetupError
from agent.install import runtimes, systemctl, templates
from agent.policy import config_files

UNITS = Path("/etc/systemd/system")
UDEV = Path("/etc/udev/rules.d")
COMMAND = Path("/usr/local/bin/bayplan")
SOCKETS = ("bayplan.socket", "bayplan-control.socket")
AGENT, RELAY = "bayplan.service", "bayplan-relay.service"

Say = Callable[[str], None]


def install(config: str, say: Say) -> None:
    paths = config_files.load(config).paths
    units = templates.units(config, paths)
    edits = {unit: runtimes.edit_for(unit) for unit in runtimes.running()}

    Path(config).parent.joinpath("conf.d").mkdir(parents=True, exist_ok=True)
    os.makedirs(paths.state_dir, mode=0o700, exist_ok=True)
    moved = any(files.read(str(UNITS / name)) not in (None, units[name].strip()) for name in SOCKETS)
    for name, text in units.items():
        (UNITS / name).parent.mkdir(exist_ok=True)
        files.replace(str(UNITS / name), text, 0o644, durable=True)
    UDEV.mkdir(parents=True, exist_ok=True)  # udev notices a new file by itself
    files.replace(str(UDEV / templates.RULES.name), templates.RULES.read_text(), 0o644, durable=True)
    _link_command()
    systemctl.run("enable", *SOCKETS, RELAY)  # which reloads systemd too
    systemctl.run("stop", AGENT)  # the next event starts the new one
    systemctl.run("restart" if moved else "start", *SOCKETS)
    say(f"Installed {', '.join(units)}.")

    if not edits:
        systemctl.run("restart", "--no-block", RELAY)
        say("Neither containerd nor CRI-O is running. bayplan will connect once one runs with NRI on.")
        return
    for unit, edit in edits.items():
        if edit:
            _reconfigure(unit, edit)
            say(f"Turned NRI on in {edit.path} and restarted {unit}. Containers kept running.")
    systemctl.run("restart", RELAY)
    say("bayplan is connected to the runtime. `bayplan status` shows what it has decided.")


def _link_command() -> None:
    script = Path(sys.executable).with_name("bayplan")
    if script.exists() and script != COMMAND and (COMMAND.is_symlink() or not COMMAND.exists()):
        COMMAND.unlink(missing_ok=True)
        COMMAND.symlink_to(script)


def _reconfigure(unit: str, edit: runtimes.Edit) -> None:
    path = edit.path.resolve()
    before = path.read_bytes().decode() if path.exists() else None
    mode = 0o644 if before is None else path.stat().st_mode & 0o777
    files.replace(str(path), edit.text, mode, durable=True)
    try:
        systemctl.run("restart", unit)
    except SetupError as error:
        if before is None:
            path.unlink()
        else:
            files.replace(str(path), before, mode, durable=True)
        systemctl.run("restart", unit)
        raise SetupError(f"{unit} does not start with NRI on, so {path} is as it was. {error}") from None
