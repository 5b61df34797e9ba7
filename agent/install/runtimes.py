"""Turning NRI on in containerd and CRI-O."""

import itertools
import re
import shlex
import subprocess
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from agent.errors import SetupError
from agent.install import systemctl

CONTAINERD, CRIO = "containerd.service", "crio.service"
_PLUGIN = "io.containerd.nri.v1.nri"


class Edit(NamedTuple):
    path: Path
    text: str


def running() -> list[str]:
    """CRI-O alone if both run, for then containerd is Docker's."""
    return [unit for unit in (CRIO, CONTAINERD) if systemctl.is_active(unit)][:1]


def edit_for(unit: str) -> Edit | None:
    """What has to change for NRI to be on. None if it is on by the runtime's configuration."""
    command = _command(unit)
    if unit == CRIO:
        if _dump(command[0], "status", "config").get("crio", {}).get("nri", {}).get("enable_nri"):
            return None
        folder = Path(_option(command, "-d", "--config-dir") or "/etc/crio/crio.conf.d")
        return Edit(folder / "90-bayplan.conf", "[crio.nri]\nenable_nri = true\n")
    path = Path(_option(command, "-c", "--config") or "/etc/containerd/config.toml")
    chosen = ("--config", str(path)) if path.exists() else ()
    section = _dump(command[0], *chosen, "config", "dump").get("plugins", {}).get(_PLUGIN)
    if section is None:
        raise SetupError("this containerd has no NRI; upgrade it to 1.7 or later")
    if not section.get("disable"):
        return None
    try:
        return Edit(path, enable_nri(path.read_bytes().decode() if path.exists() else "version = 2\n"))
    except (ValueError, TOMLKitError) as error:
        raise SetupError(f'{path}: {error}; set disable = false in [plugins."{_PLUGIN}"] yourself') from None


def enable_nri(text: str) -> str:
    """containerd's configuration with NRI on, and all else as it was."""
    document: Any = tomlkit.parse(text)
    # A file of version 1 names a plugin by the last part alone.
    name = _PLUGIN if document.get("version", 1) > 1 else "nri"
    if name not in document.get("plugins", {}):
        text += f'\n[plugins."{name}"]\n  disable = false\n'
        tomllib.loads(text)
        return text
    document["plugins"][name]["disable"] = False
    return tomlkit.dumps(document)


def _command(unit: str) -> list[str]:
    found = re.search(r"path=(\S+) ; argv\[\]=(.*?) ;", systemctl.show(unit, "ExecStart"))
    if found is None:
        raise SetupError(f"cannot tell what {unit} runs; turn NRI on in it yourself")
    return [found[1], *shlex.split(found[2])[1:]]


def _option(command: list[str], *names: str) -> str | None:
    words = [part for word in command for part in word.split("=", 1)]
    return next((value for name, value in itertools.pairwise(words) if name in names), None)


def _dump(*command: str) -> dict[str, Any]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    try:
        if done.returncode == 0:
            return tomllib.loads(done.stdout)
    except ValueError:
        pass
    raise SetupError(
        f"`{' '.join(command)}` failed: {done.stderr.strip()}; correct the runtime's configuration"
    )
