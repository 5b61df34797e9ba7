"""The `bayplan` command. Each subcommand is a module with a `run`, imported only when it is the one."""

import argparse
import importlib
import sys

from agent.cli import simulate
from agent.errors import SetupError
from agent.policy.config_files import DEFAULT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bayplan",
        description="Gives containers their CPUs, memory nodes, rlimits, devices and load balancing.",
    )
    parser.add_argument("--version", action="store_const", const="version", dest="shortcut", help="show it")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("--config", default=DEFAULT, metavar="FILE", help="default: %(default)s")
        return added

    status = command("status", "show the pools, and what each container has")
    status.add_argument("--json", action="store_true", help="print JSON instead of tables")
    explain = command("explain", "say why a pod's containers got what they got, or were refused")
    explain.add_argument("pod", metavar="POD", help="NAME, NAMESPACE/NAME or a uid")
    explain.add_argument("-n", "--namespace", default="", help="default: any")
    explain.add_argument("--json", action="store_true", help="print JSON instead of sentences")
    command("reconcile", "read the machine again, and repair what needs it")
    simulate.declare(command("simulate", "show what the pods in some manifests would get, changing nothing"))
    command("serve", "run the NRI door in the foreground, without systemd")
    command("relay", "hold the NRI connection; this is what bayplan-relay.service runs")
    install = command("install", "install the units and programs, set the runtimes up and start bayplan")
    install.add_argument(
        "--door",
        action="extend",
        type=lambda text: text.split(","),
        metavar="nri|wrapper|hooks",
        help="how events reach bayplan; several with commas. Default: as before, at first nri",
    )
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if not (name := arguments.shortcut or arguments.command):
        parser.error("name a command")
    try:
        importlib.import_module(f"agent.cli.{name}").run(arguments)
    except SetupError as error:
        print(f"bayplan: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
