"""What is installed on the host, and the way from one installation to another, or to none."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from agent import config_files, files
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.install import edits, installer, manifest, uninstaller
from agent.install.edits import Edit
from agent.rollout import drop_in


class Installation(NamedTuple):
    config: str  # the main file
    python: str = ""  # empty if bayplan is not installed
    doors: Sequence[str] = ()
    required: bool = False
    drop_in: str | None = None
    absent: Sequence[str] = ()  # those of bayplan's folders that do not exist


def current() -> Installation:
    installed = manifest.load()
    main = installed.config or config_files.DEFAULT
    file, state_dir = drop_in_path(main), Path(config_files.find_paths(main).state_dir)
    absent = [str(folder) for folder in (*file.parents, state_dir) if not folder.exists()]
    doors = sorted(installed_doors.choose(None)) if installed.python else []
    return Installation(main, installed.python, doors, installer.is_required(), edits.current(file), absent)


def drop_in_path(main: str) -> Path:
    return Path(config_files.drop_ins(main), drop_in.NAME)


def load(file: str) -> Installation | None:
    """A later release may have added keys."""
    if (text := files.read(file)) is None:
        return None
    return Installation(
        **{key: value for key, value in json.loads(text).items() if key in Installation._fields}
    )


def save(file: str, installation: Installation) -> None:
    files.replace(file, json.dumps(installation._asdict()), durable=True)


def _write_drop_in(wanted: Installation) -> None:
    # A plugin's table can hold a licence key.
    edits.apply(edits.needed([Edit(drop_in_path(wanted.config), wanted.drop_in, 0o600)]))


def change_to(wanted: Installation, *, risk_gpus: bool = False) -> None:
    """Also goes back: an earlier release's own `bayplan install` does that. Raises SetupError or OSError."""
    now, main = current(), wanted.config
    if not os.path.exists(wanted.python):
        _remove(now, wanted)
        return
    published = _published(main) if now.python else None
    _write_drop_in(wanted)
    # A change of the configuration alone needs no restart of the relay, and no reload of systemd.
    same = (now.python, now.doors, now.required) == (wanted.python, list(wanted.doors), wanted.required)
    if not (same and wanted.python == sys.executable and installer.is_current(main)):
        options = ["--door", ",".join(wanted.doors)]
        if wanted.required != now.required:
            options.append("--required" if wanted.required else "--no-required")
        if risk_gpus and wanted.python == sys.executable:  # an earlier release may lack the option
            options.append("--risk-gpus")
        _run(wanted, "install", *options)
    _run(wanted, "reconcile")
    if published and not _published(main):
        with contextlib.suppress(SetupError):  # the condition's heartbeat then shows that it is old
            _run(wanted, "publish", "--withdraw", "--kubeconfig", published)


def _remove(now: Installation, wanted: Installation) -> None:
    state_dir = config_files.find_paths(now.config).state_dir
    if now.python:
        uninstaller.uninstall(now.config, print)
    _write_drop_in(wanted)
    # What an operator has put beside the configuration since then stays.
    if state_dir in wanted.absent:
        shutil.rmtree(state_dir, ignore_errors=True)
    edits.remove_if_empty(map(Path, wanted.absent))


def _published(main: str) -> str:
    """The kubeconfig that the publisher uses."""
    try:
        return config_files.Source(main).current().cluster.kubeconfig
    except SetupError:
        return ""


def _run(installation: Installation, command: str, *options: str) -> None:
    words = [installation.python, "-I", "-m", "agent", command, "--config", installation.config, *options]
    done = subprocess.run(words, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        said = done.stderr.rpartition("bayplan: ")[2].strip()
        raise SetupError(f"`bayplan {command}` has failed: {said}")
    sys.stderr.write(done.stderr)
