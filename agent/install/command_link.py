"""The link `bayplan`, for an environment that has its command in its own folder."""

import sys
from collections.abc import Iterator
from pathlib import Path

from agent.install import edits, programs
from agent.install.edits import Edit


def places() -> tuple[Path, Path]:
    return programs.FOLDER / "bayplan", programs.SPARE / "bayplan"


def plan() -> list[Edit]:
    """A package has its command in /usr/bin, which a link to another environment would hide."""
    script, (usual, spare) = _script(), places()
    link = spare if edits.is_read_only(usual.parent) else usual
    others = [edit for edit in removals() if edit.path != link]
    if script == link or (link.exists() and not link.is_symlink()):
        return others
    return [*others, Edit(link, str(script) if script.exists() else None, link=True)]


def removals() -> list[Edit]:
    return [Edit(link, None, link=True) for link in places() if not edits.is_read_only(link.parent)]


def notes() -> Iterator[str]:
    script, (usual, spare) = _script(), places()
    if not edits.is_read_only(usual.parent) or usual.resolve() == script.resolve():
        return
    command = spare if script.exists() else "/usr/bin/bayplan"
    if usual.exists():
        yield f"WARNING: {usual} runs another bayplan, and is on a read-only file system. Use {command}."
    elif script.exists():
        yield f"{usual.parent} is read-only, so the command is {command}."


def _script() -> Path:
    return Path(sys.executable).with_name("bayplan")
