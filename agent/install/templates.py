"""The units in systemd/, filled in for this installation."""

import shlex
import sys
from pathlib import Path

from agent.errors import SetupError
from agent.hooks import launch
from agent.install import extension
from agent.install.units import AGENT, EXTENSION, RELAY, has_restart_signal
from agent.policy.config import Paths

_HERE = Path(__file__).parent
_FOLDER = _HERE / "units" if (_HERE / "units").is_dir() else _HERE.parents[1] / "systemd"  # a checkout
RULES = _FOLDER / "90-bayplan.rules"
EKS_PROGRAM = Path("/usr/bin/nodeadm")
_SMALL_PROGRAMS = {"CHECK": "agent.daemon.check", "HEARTBEAT": "agent.cluster.heartbeat"}
_STATE_ROOT = "/var/lib/"
_FOR_EXTENSION = {
    EXTENSION: "extension.service",
    f"{AGENT}.d/extension.conf": "extension-agent.conf",
    "bayplan-reconcile.service.d/extension.conf": "extension-reconcile.conf",
}


def units(config: str, paths: Paths) -> dict[str, str]:
    """Texts by path below the folder of units."""
    values = {
        "PYTHON": sys.executable,
        "CONFIG": config,
        "RUN_DIR": paths.run_dir,
        "STATE_DIR": paths.state_dir,
        "METRICS_DIR": str(Path(paths.metrics).parent),
    }
    for value in *values.values(), launch.ROOT:
        if any(char.isspace() or char in "%$\"'\\" for char in value):
            raise SetupError(f"{value!r} cannot stand in a unit; use a path without spaces, quotes, % or $")
    values |= {name: shlex.join(launch.isolated_command(it)) for name, it in _SMALL_PROGRAMS.items()}
    # The sandbox keeps the agent from creating a deleted folder again. systemd can, but only below /var/lib.
    below = paths.state_dir.startswith(_STATE_ROOT)
    values["STATE_NAME"] = paths.state_dir.removeprefix(_STATE_ROOT) if below else ""
    texts = {file.name: file.read_text() for file in sorted(_FOLDER.glob("bayplan*"))}
    texts["irqbalance.service.d/bayplan.conf"] = (_FOLDER / "irqbalance.conf").read_text()
    if EKS_PROGRAM.exists():
        texts["nodeadm-run.service.d/bayplan.conf"] = (_FOLDER / "nodeadm.conf").read_text()
    if not has_restart_signal():
        texts[f"{RELAY}.d/bayplan.conf"] = (_FOLDER / "old-systemd-relay.conf").read_text()
    if extension.is_in_use():
        values |= {"ENV": str(extension.ENV), "BUILD": extension.build()}
        texts |= {name: (_FOLDER / file).read_text() for name, file in _FOR_EXTENSION.items()}
    for name, value in values.items():
        texts = {unit: text.replace(f"@{name}@", value) for unit, text in texts.items()}
    return texts
