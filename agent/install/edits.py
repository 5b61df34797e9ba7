"""Changes to files: showing them, making them, and taking them back."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from agent import files
from agent.errors import SetupError

# containerd's configuration can hold a registry's password, and a diff ends up in logs.
_SECRET = re.compile(r"(?i)^(.*?(?:password|auth|token|secret)\w*[\"']?\s*=).*")


class Edit(NamedTuple):
    path: Path
    text: str | None  # None removes the file
    mode: int | None = None  # by default the one that it has
    draft: Path | None = None  # where to write it first, if the runtime would read a half-written file
    link: bool = False  # the text is where a symbolic link leads
    operator_file: bool = False  # uninstalling restores it instead of removing it

    def before(self) -> str | None:
        if self.link:
            return os.readlink(self.path) if self.path.is_symlink() else None
        return current(self.path)


def current(path: Path) -> str | None:
    return path.read_bytes().decode() if path.exists() else None


def is_read_only(path: Path) -> bool:
    """Whether it is on a read-only file system, or would be if it existed."""
    nearest = next(it for it in (path, *path.parents) if it.exists())
    return bool(os.statvfs(nearest).f_flag & os.ST_RDONLY)


def apply(edits: Iterable[Edit]) -> None:
    """In order, so a file can be whole before the next refers to it."""
    for edit in edits:
        if edit.text is None or edit.link:
            edit.path.unlink(missing_ok=True)
        if edit.text is None:
            continue
        # Rootless Podman fails on a folder that it cannot read, whatever root's umask was.
        for folder in missing_folders([edit]):
            folder.mkdir()
            folder.chmod(0o755)
        if edit.link:
            edit.path.symlink_to(edit.text)
            continue
        old = edit.path.stat() if edit.path.exists() else None
        mode = edit.mode or (old.st_mode & 0o777 if old else 0o644)
        files.replace(str(edit.draft or edit.path), edit.text, mode, durable=True)
        if edit.draft:
            os.replace(edit.draft, edit.path)
        if old:
            os.chown(edit.path, old.st_uid, old.st_gid)


def needed(edits: Iterable[Edit]) -> list[Edit]:
    """The edits that change something. Of several for one file, the last counts."""
    latest = {edit.path: edit for edit in edits}
    return [edit for edit in latest.values() if edit.text != edit.before()]


def inverse(edits: Iterable[Edit]) -> list[Edit]:
    """The edits that undo these. Call it before they are applied."""
    undo = []
    for edit in edits:
        mode = edit.path.stat().st_mode & 0o777 if edit.path.exists() else None
        undo.append(edit._replace(text=edit.before(), mode=mode))
    return undo[::-1]


def missing_folders(edits: Iterable[Edit]) -> list[Path]:
    """Those that the edits would make, each before any inside it."""
    return sorted(
        {it for edit in edits if edit.text is not None for it in edit.path.parents if not it.exists()}
    )


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def described(edit: Edit, *, diff: bool) -> Iterator[str]:
    before = edit.before()
    if before is None:
        verb = "create"
    elif edit.text is None:
        verb = "remove"
    else:
        verb = "change"
    yield f"  {verb} {edit.path}" + (f" -> {edit.text}" if edit.link and edit.text else "")
    if diff and not edit.link:
        lines = difflib.unified_diff((before or "").splitlines(), (edit.text or "").splitlines(), lineterm="")
        yield from ("    " + _SECRET.sub(r"\1 (hidden)", line) for line in list(lines)[2:])


@contextlib.contextmanager
def undone_on_failure(undo: contextlib.ExitStack) -> Iterator[None]:
    """Unwinds the stack if the block fails or is interrupted. A step that fails stops no other."""
    try:
        yield
    except BaseException as error:
        try:
            undo.close()
        except (SetupError, OSError) as second:
            raise SetupError(f"{error}\nTaking the changes back has failed as well: {second}") from None
        if isinstance(error, SetupError | OSError):
            raise SetupError(f"{error}\nEverything is as it was. `journalctl -e` has the reason.") from None
        raise
