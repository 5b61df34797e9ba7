"""`bayplan bypass`. It needs neither the agent nor a valid configuration."""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser, Namespace

from agent import config_files, files
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.hooks import bypass, protocol, relay_control
from agent.policy.config import Paths


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("state", nargs="?", choices=("on", "off"), help="default: show which it is")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> int:
    paths = config_files.find_paths(arguments.config)
    if os.path.exists(paths.run_dir) and not os.access(paths.run_dir, os.X_OK):
        raise SetupError(f"{paths.run_dir} is for root only; use sudo")
    problems = []
    places = dict.fromkeys((_installed_paths(arguments.config, paths), paths))  # one, if both are the same
    try:
        if arguments.state == "on":
            problems = [problem for each in places for problem in _turn_on(each)]
        elif arguments.state == "off":
            problems = [problem for each in places for problem in _turn_off(each)]
            problems += _adopt_missed(arguments.config, paths)
    except OSError as error:
        remedy = "use sudo" if isinstance(error, PermissionError) else "make room in paths.run_dir"
        raise SetupError(f"cannot write {error.filename}: {error.strerror}; {remedy}") from None
    on, kept = bypass.is_on(paths.run_dir, paths.state_dir), bypass.is_kept(paths.state_dir)
    if arguments.json:
        from agent.cli import terminal  # only now, so that the switch does not wait for rich

        terminal.print_json({"on": on, "on_after_reboot": kept})
    else:
        print(_describe(on, kept))
    for problem in problems:
        print(f"bayplan: {problem}", file=sys.stderr)
    return 3 if problems else 0


def _installed_paths(config: str, paths: Paths) -> Paths:
    """Where the running relay and the OCI clients look, though the configuration may have changed since."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        saved = json.loads(files.read(str(installed_doors.RECORD.with_name("installed.json"))) or "")
        if saved["config"] == os.path.abspath(config):
            return paths._replace(run_dir=saved["run_dir"], state_dir=saved["state_dir"])
    return paths


def _describe(on: bool, kept: bool) -> str:
    until = "" if on == kept else " until the next reboot"
    return f"Bypass is on{until}: every container passes unchanged." if on else f"Bypass is off{until}."


def _turn_on(paths: Paths) -> list[str]:
    # It is in force before the state disk is touched, which may stall.
    _create(paths.run_dir, bypass.ON)
    _remove(paths.run_dir, bypass.OFF)
    relay_control.wake(paths.run_dir, relay_control.CHECK_BYPASS)
    try:
        _create(paths.state_dir, bypass.ON)
    except OSError as error:
        return [f"cannot write in {paths.state_dir}: {error.strerror}; run this again after a reboot"]
    return []


def _turn_off(paths: Paths) -> list[str]:
    problems = []
    try:
        _remove(paths.state_dir, bypass.ON)
    except OSError as error:
        _create(paths.run_dir, bypass.OFF)
        problems.append(f"cannot remove {error.filename}: {error.strerror}; remove it before a reboot")
    _remove(paths.run_dir, bypass.ON)
    relay_control.wake(paths.run_dir, relay_control.CHECK_BYPASS)
    return problems


def _adopt_missed(config: str, paths: Paths) -> list[str]:
    """The relay does this for the NRI door. The OCI door has no resident process that could."""
    if not os.path.exists(os.path.join(paths.run_dir, protocol.MISSED)):
        return []
    from agent.api import client
    from agent.gen.rpc.bayplan import v1

    try:
        client.call(config, lambda stub: stub.reconcile(v1.ReconcileRequest()))
    except SetupError as error:
        return [f"the containers that passed meanwhile are not adopted yet: {error}"]
    return []


def _create(folder: str, name: str) -> None:
    os.makedirs(folder, mode=0o700, exist_ok=True)
    os.close(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o600))
    _sync_folder(folder)


def _remove(folder: str, name: str) -> None:
    if os.path.lexists(path := os.path.join(folder, name)):
        os.unlink(path)
        _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    with contextlib.suppress(OSError):  # the change is made, but may not survive a power loss
        os.fsync(descriptor)
    os.close(descriptor)
