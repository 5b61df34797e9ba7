"""`bayplan uninstall`."""

import os
from argparse import ArgumentParser, Namespace

from agent.cli.install import as_root, say
from agent.install import uninstaller


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="show every change, and make none")
    parser.add_argument("--purge", action="store_true", help="also delete /etc/bayplan and paths.state_dir")


def run(arguments: Namespace) -> None:
    with as_root("uninstalling"):
        config = os.path.abspath(arguments.config)
        uninstaller.uninstall(config, say, purge=arguments.purge, dry_run=arguments.dry_run)
