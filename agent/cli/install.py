"""`bayplan install`."""

import os
from argparse import ArgumentParser, Namespace

from agent.cli import reconcile
from agent.errors import SetupError
from agent.install import doors, installer


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--door",
        action="extend",
        type=lambda text: text.split(","),
        metavar="nri|wrapper|hooks",
        help="how events reach bayplan; several with commas. Default: as before, at first nri",
    )


def run(arguments: Namespace) -> None:
    chosen = doors.choose(arguments.door)
    if os.geteuid():
        raise SetupError("installing needs root; use sudo")
    if not os.path.isdir("/run/systemd/system"):
        raise SetupError("systemd is not running here; use `bayplan serve` instead")
    try:
        installer.install(os.path.abspath(arguments.config), chosen, print)
    except OSError as error:
        raise SetupError(f"{error}; correct that and run this again") from None
    if chosen - {doors.NRI}:
        reconcile.run(arguments)  # no relay's Synchronize tells the agent of these doors' containers
