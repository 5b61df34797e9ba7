"""Changes to files that runtimes read, and taking them back."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from agent import files
from agent.errors import SetupError
from agent.install import systemctl


class Edit(NamedTuple):
    path: Path
    text: str | None  # None removes the file
    mode: int | None = None  # by default the one that it has
    draft: Path | None = None  # for a folder in which even a half-written file would be read


def current(path: Path) -> str | None:
    return path.read_bytes().decode() if path.exists() else None


def apply(edits: Iterable[Edit]) -> None:
    """In order, so a file can be whole before the next refers to it."""
    for edit in edits:
        if edit.text is None:
            if edit.path.exists():
                edit.path.unlink()
            continue
        mode = edit.mode or (edit.path.stat().st_mode & 0o777 if edit.path.exists() else 0o644)
        # Rootless Podman fails on a folder that it cannot read, whatever root's umask was.
        for folder in reversed(edit.path.parents):
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)
        files.replace(str(edit.draft or edit.path), edit.text, mode, durable=True)
        if edit.draft:
            os.replace(edit.draft, edit.path)


def needed(edits: Iterable[Edit]) -> list[Edit]:
    return [edit for edit in edits if edit.text != current(edit.path)]


def apply_and_restart(unit: str, edits: list[Edit]) -> None:
    undo = [edit._replace(text=current(edit.path)) for edit in reversed(edits)]
    try:
        apply(edits)
        systemctl.run("restart", unit)
    except (SetupError, OSError) as error:
        apply(needed(undo))
        systemctl.run("reset-failed", unit)  # or its start limit may refuse the next try
        systemctl.run("restart", unit)
        raise SetupError(f"{unit} could not be set up, so its configuration is as it was. {error}") from None
