"""What bayplan has changed on the host, written down before the change.

The file lives in the run directory, apart from the checkpoint: it outlives damage to that, but not a reboot.
"""

import json
import logging
import os
from typing import NamedTuple

from agent import files

FILE = "undo.json"

log = logging.getLogger(__name__)


class Record(NamedTuple):
    kind: str  # which part of the agent looks after it
    before: str  # what to put back
    value: str | None  # what bayplan wants there; None once it has been put back
    was: str = ""  # what was there just before `value` was written, or what lingers
    settled: bool = True  # systemd, which would revert the file or has to act on it, has been told
    lingers: bool = (
        False  # the kernel does not take `before` yet, so the file has something that means the same
    )


class Undo:
    """Records by the path of the kernel file that they are about."""

    def __init__(self, run_dir: str, boot: str) -> None:
        self._path, self._boot = os.path.join(run_dir, FILE), boot
        self.records: dict[str, Record] = {}
        if text := files.read(self._path):
            try:
                saved = json.loads(text)
                if saved["boot"] == boot:
                    self.records = {path: Record(*fields) for path, fields in saved["records"].items()}
            except (ValueError, LookupError, TypeError, AttributeError):
                log.error("%s is damaged; a reboot will put back what bayplan changed before now", self._path)

    def of(self, kind: str) -> dict[str, Record]:
        return {path: record for path, record in self.records.items() if record.kind == kind}

    def write(self, changes: dict[str, Record | None]) -> None:
        """None removes a record. Raises OSError, and then the host must be left as it is."""
        if not changes:
            return
        records = {path: record for path, record in (self.records | changes).items() if record}
        if records != self.records:
            files.replace(self._path, json.dumps({"boot": self._boot, "records": records}))
            self.records = records
