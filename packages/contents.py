"""What all the packages hold: a base, bayplan's own code, and its manual."""

import hashlib
import shutil
from pathlib import Path
from typing import NamedTuple

from packages import tools
from packages.target import ENV, HOME, Architecture

SCRIPTS = Path(__file__).with_name("scripts")
# The .deb and the .rpm run everything by way of this link, which their scripts move during an upgrade.
CURRENT = f"{HOME}/current"
SUMMARY = "CPUs, memory nodes, rlimits and devices for containers"
DESCRIPTION = (
    "A node agent between the container runtime and the kernel. Installing the",
    "package changes no runtime; `bayplan install` does.",
)
_COMMAND = """#!/{env}/bin/python -I
import sys

from agent.cli.main import main

sys.exit(main())
"""


class Contents(NamedTuple):
    version: str
    architecture: Architecture
    base: Path  # see base.py
    code: Path  # this and the next are laid out from the root
    manual: Path
    quick: bool  # to compress little or nothing

    def lay_out(self, root: Path, env: str) -> None:
        """All but the format's own files. The command runs the environment by the path `env`."""
        shutil.copytree(self.base / "root", root, symlinks=True)
        tools.copy(self.code, root)
        tools.copy(self.manual, root)
        add_command(root, env)


def add_command(root: Path, env: str) -> None:
    tools.write(root / "usr/bin/bayplan", _COMMAND.format(env=env), 0o755)


def add_build(code: Path, base: Path) -> None:
    """Writes BUILD, which differs whenever a file of the environment does."""
    lines = [f"{tools.digest(path)} {path.relative_to(code)}" for path in tools.files(code)]
    whole = hashlib.sha256("\n".join([tools.digest(base / "root.tar"), *lines]).encode())
    tools.write(code / ENV / "BUILD", whole.hexdigest()[:12] + "\n")
