"""The install manifest: what installing changes on a node, for an upgrade and for `bayplan uninstall`.

It is written before the changes. It lies beside the configuration, because the state folder may be deleted.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tomlkit.exceptions import TOMLKitError

from agent.doors import installed_doors
from agent.errors import SetupError
from agent.install import edits, reverting
from agent.install.edits import Edit


class Original(NamedTuple):
    """A file of the operator's."""

    text: str | None  # without bayplan; None if there was no such file
    written: str  # as bayplan left it
    exact: bool = True  # nobody else has edited it since bayplan first did


class Manifest(NamedTuple):
    python: str = ""
    config: str = ""
    run_dir: str = ""
    state_dir: str = ""
    files: tuple[str, ...] = ()  # bayplan's own
    folders: tuple[str, ...] = ()  # those that did not exist
    originals: Mapping[str, Original] = {}

    def after(self, changes: Iterable[Edit], folders: Iterable[Path]) -> "Manifest":
        own, originals = set(self.files), dict(self.originals)
        for edit in changes:
            name = str(edit.path)
            if edit.text is None:
                own.discard(name)
            elif edit.operator_file:
                originals[name] = self.original(edit.path)._replace(written=edit.text)
            else:
                own.add(name)
        made = {*self.folders, *map(str, folders)}
        return self._replace(files=tuple(sorted(own)), folders=tuple(sorted(made)), originals=originals)

    def original(self, path: Path) -> Original:
        """What the file would be without bayplan, with whatever the operator has done to it since."""
        now, known = edits.current(path), self.originals.get(str(path))
        if known is None or now in (None, known.text):
            return Original(now, now or "")
        if now == known.written:
            return known
        try:
            return Original(reverting.without(now or "", known.text or "", known.written), now or "", False)
        except (ValueError, TOMLKitError) as error:
            raise SetupError(f"{path}: {error}; correct it and run this again") from None

    def read_only_files(self) -> list[str]:
        """Those that were written before /usr became read-only."""
        present = (it for it in self.files if os.path.lexists(it))
        return [it for it in present if edits.is_read_only(Path(it).parent)]

    def edit(self) -> Edit:
        """It keeps the keys, and the last fields of each original, that only a newer release knows."""
        saved = _saved()
        before = saved.get("originals", {})
        originals = {name: [*it, *before.get(name, [])[len(it) :]] for name, it in self.originals.items()}
        content = saved | self._asdict() | {"originals": originals}
        return Edit(path(), json.dumps(content, indent=2) + "\n", 0o600)


def path() -> Path:
    return installed_doors.RECORD.with_name("installed.json")


def _saved() -> Any:
    return json.loads(edits.current(path()) or "{}")


def load() -> Manifest:
    """An empty one if bayplan is not installed."""
    try:
        saved = _saved()
        found = Manifest(**{key: value for key, value in saved.items() if key in Manifest._fields})
        known = len(Original._fields)
        return found._replace(
            originals={name: Original(*it[:known]) for name, it in saved.get("originals", {}).items()}
        )
    except (ValueError, TypeError, AttributeError):
        raise SetupError(
            f"{path()} is damaged; delete it and run this again, and bayplan will "
            "recognize its own changes by their content"
        ) from None
