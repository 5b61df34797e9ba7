"""The agent's log: fields in the journal under systemd, else plain lines on standard error."""

import logging
import os
import socket
import struct
import traceback
from collections.abc import Iterator

from agent.state.history import Entry
from agent.text import printable

_JOURNAL = "/run/systemd/journal/socket"
_PRIORITIES = {logging.CRITICAL: "2", logging.ERROR: "3", logging.WARNING: "4", logging.INFO: "6"}
_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}
_LONGEST = 32 << 10  # bytes of a field; far below the size of a datagram

log = logging.getLogger(__name__)


def set_up(journal: str = _JOURNAL) -> None:
    handler: logging.Handler
    if _stderr_is_journal() and os.path.exists(journal):
        handler = JournalHandler(journal)
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_PlainFormatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def publish(entry: Entry) -> None:
    fields = {
        "EVENT": entry.event,
        "NAMESPACE": entry.namespace,
        "POD": entry.pod,
        "POD_UID": entry.uid,
        "CONTAINER": entry.container,
        "CONTAINER_ID": entry.id,
        "POOL": entry.pool,
        "CPU_POOL": entry.cpu_pool,
        "CPUS": entry.cpus,
        "MEMS": entry.mems,
        "MODE": entry.mode,
    }
    log.log(_LEVELS.get(entry.level, logging.INFO), "%s", entry.sentence, extra={"fields": fields})


class JournalHandler(logging.Handler):
    """Speaks journald's native protocol. Lines that journald is too busy for are dropped and counted."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._dropped = 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 20)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            given = getattr(record, "fields", {})
            fields = {f"BAYPLAN_{name}": printable(value) for name, value in given.items() if value}
            fields |= {"MESSAGE": "\n".join(_lines(record)), "PRIORITY": _PRIORITIES.get(record.levelno, "7")}
        except Exception:  # a faulty call must not fail an event
            self.handleError(record)
            return
        self.flush()
        if not self._send(fields):
            self._dropped += 1

    def flush(self) -> None:
        message = f"the journal did not take {self._dropped} of the lines before this; see `bayplan history`"
        if self._dropped and self._send({"MESSAGE": message, "PRIORITY": "4"}):
            self._dropped = 0

    def close(self) -> None:
        self._socket.close()
        super().close()

    def _send(self, fields: dict[str, str]) -> bool:
        datagram = b""
        # Each value goes with its length, so nothing in it can start another field.
        for name, text in (fields | {"SYSLOG_IDENTIFIER": "bayplan"}).items():
            value = text.encode()[:_LONGEST].decode(errors="ignore").encode()
            datagram += b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(value)), value)
        try:
            self._socket.sendto(datagram, self._path)
        except OSError:
            return False
        return True


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(f"bayplan: {line}" for line in _lines(record))


def _lines(record: logging.LogRecord) -> Iterator[str]:
    yield printable(record.getMessage())
    if record.exc_info and (error := record.exc_info[1]):
        for part in filter(str.strip, traceback.format_exception(error)):
            # Only frames get several lines. An exception's own text may come from a pod.
            lines = part.splitlines() if part.startswith('  File "') else [part.strip("\n")]
            yield from map(printable, lines)


def _stderr_is_journal() -> bool:
    """The variable alone may have been inherited from a service further up."""
    try:
        status = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
