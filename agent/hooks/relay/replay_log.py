"""Where a connection to the runtime stands, in a file in memory that the next relay gets with the socket.

Whenever the relay is killed, the record is true or says UNKNOWN. It ends at a fixed place, with its footer
last. The kernel writes a page at a time and in order, so a footer is never seen without its payload.

    ... payload | state (1 byte), payload's length (4), time in microseconds (8) | notes, to the file's end

This layout and the notes' fields are an agreement between versions: see `handover.VERSION`.
"""

import posix

UNKNOWN = 0
# The payload is all that was read since the connection was last idle. None of it has been answered.
UNANSWERED = 1
# The payload answers all that was read. It has been sent whole, or not at all.
ANSWERING = 2

_END = 1 << 20  # a pod's annotations have 256 KiB at most; the file is sparse
_FOOTER = 13
_PAGE = 4096
# The kernel sends this much on a local socket in one piece.
_ONE_PIECE = 32 << 10


class ReplayLog:
    """Tell it of each read and each send, before and after."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._state = UNKNOWN
        self._unanswered: bytes | None = None  # None until the connection is idle again

    @property
    def known(self) -> bool:
        return self._state != UNKNOWN

    def load(self) -> tuple[int, bytes, float]:
        """The state, the payload and the time of the last record, from which this log goes on."""
        footer = posix.pread(self.descriptor, _FOOTER, _END - _FOOTER)
        length = int.from_bytes(footer[1:5])
        if len(footer) < _FOOTER or footer[0] not in (UNANSWERED, ANSWERING) or length > _END - _FOOTER:
            return UNKNOWN, b"", 0.0
        payload = posix.pread(self.descriptor, length, _END - _FOOTER - length)
        self._state = footer[0]
        self._unanswered = payload if self._state == UNANSWERED else b""
        return self._state, payload, int.from_bytes(footer[5:]) / 1e6

    def before_read(self) -> None:
        self._mark_unknown()

    def after_read(self, data: bytes, now: float) -> None:
        if self._unanswered is not None and len(self._unanswered) + len(data) <= _END - _FOOTER:
            self._unanswered += data
            self._write(UNANSWERED, self._unanswered, now)
        else:
            self._unanswered = None

    def before_send(self, output: bytearray, answers_all: bool) -> None:
        if answers_all and self._unanswered is not None and len(output) <= _ONE_PIECE:
            self._write(ANSWERING, output, 0.0)
        else:
            self._mark_unknown()

    def after_send(self, idle: bool, now: float) -> None:
        self._unanswered = b"" if idle else None
        self._write(UNANSWERED if idle else UNKNOWN, b"", now)

    def notes(self) -> bytes:
        with open(self.descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(_END)
            return file.readall()

    def add_notes(self, notes: bytes) -> None:
        posix.pwrite(self.descriptor, notes, max(posix.fstat(self.descriptor).st_size, _END))

    def cut_notes(self, length: int) -> None:
        posix.ftruncate(self.descriptor, _END + length)

    def _mark_unknown(self) -> None:
        if self._state != UNKNOWN:
            self._state = UNKNOWN
            posix.pwrite(self.descriptor, b"\0", _END - _FOOTER)

    def _write(self, state: int, payload: bytes | bytearray, now: float) -> None:
        length = len(payload)
        if length > _PAGE - _FOOTER:  # the old footer must never be read with half of the new payload
            self._mark_unknown()
        footer = state.to_bytes(1) + length.to_bytes(4) + int(now * 1e6).to_bytes(8)
        posix.pwrite(self.descriptor, payload + footer, _END - _FOOTER - length)
        self._state = state
