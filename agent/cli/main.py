"""The `bayplan` command.

Each subcommand is a module, which is imported only when it is needed. Its `run` may return an exit status.
It may have `declare`, which adds its options, and `declare_config`, which adds a `--config` of its own.
"""

import argparse
import importlib
import sys
from collections.abc import Collection
from types import ModuleType

from agent.config_files import DEFAULT
from agent.errors import SetupError

COMMANDS = {
    "status": "draw the machine, and show what each container has",
    "explain": "say why a pod's containers got what they got, or were refused",
    "noise": "watch a pinned pod's CPUs, and rank what else runs there",
    "history": "list the recent decisions and refusals",
    "simulate": "show what the pods in some manifests would get, changing nothing",
    "doctor": "check the node, and list the pods that would be refused",
    "config": "show where each value comes from, or check a configuration on the running containers",
    "notify": "run a notifier that pods have declared, at most once",
    "notifications": "list the notifiers that have run, and their results",
    "reconcile": "read the machine again, and repair what needs it",
    "repin": "move pinned containers off CPUs that have been reserved since",
    "tune": "change a running container's governor and frequency range",
    "release": "free the CPUs and devices of one container that is stuck",
    "bypass": "let every container through unchanged, or stop doing so",
    "bundle": "pack the state and the logs for a bug report",
    "install": "install the units and programs, set the runtimes up and start bayplan",
    "uninstall": "put back the runtimes' configuration and the host, and remove the units",
    "kubelet-state": "print the grants as a cpu_manager_state, to hand them to the kubelet",
    "completion": "print the script that completes these commands in a shell",
    "publish": "bring the node's topology object, condition and taint up to date",
    "poll": "run the notifiers that the cluster's notification objects ask for",
    "serve": "run the NRI door in the foreground, without systemd",
    "relay": "hold the NRI connection; this is what bayplan-relay.service runs",
    "pod-resources": "serve the PodResources API; this is what bayplan-pod-resources.service runs",
}


def parser(with_options: Collection[str] = COMMANDS) -> argparse.ArgumentParser:
    """Only the commands named in `with_options` are imported, and get their own options."""
    root = argparse.ArgumentParser(
        prog="bayplan",
        description="Gives containers their CPUs, memory nodes, rlimits, devices and load balancing.",
    )
    root.add_argument("--version", action="store_const", const="version", dest="shortcut", help="show it")
    commands = root.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module = _module(name) if name in with_options else None
        declare_config = getattr(module, "declare_config", _declare_config)
        declare_config(command)
        if declare := getattr(module, "declare", None):
            declare(command)
    return root


def main() -> int:
    root = parser(sys.argv[1:2])
    arguments = root.parse_args()
    if not (name := arguments.shortcut or arguments.command):
        root.error("name a command")
    try:
        return int(_module(name).run(arguments) or 0)
    except SetupError as error:
        print(f"bayplan: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _declare_config(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", default=DEFAULT, metavar="FILE", help="default: %(default)s")


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"agent.cli.{command.replace('-', '_')}")
