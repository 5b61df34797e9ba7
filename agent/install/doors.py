"""Which ways in a node has."""

from collections.abc import Sequence
from pathlib import Path

from agent import files
from agent.errors import SetupError, quoted
from agent.install.edits import Edit

NRI, WRAPPER, HOOKS = ALL = "nri", "wrapper", "hooks"
RECORD = Path("/etc/bayplan/doors")

Doors = frozenset[str]


def choose(asked: Sequence[str] | None) -> Doors:
    """Those asked for, else those of the last installation, else NRI."""
    names = asked or (files.read(str(RECORD)) or NRI).split()
    for name in names:
        if name not in ALL:
            where = "" if asked else f" in {RECORD}"
            raise SetupError(f"{quoted(name)}{where} is no door; use --door with nri, wrapper or hooks")
    return frozenset(names)


def record(doors: Doors) -> Edit:
    return Edit(RECORD, "".join(f"{door}\n" for door in ALL if door in doors))
