"""The relay's requests to the agent, in order and with their deadlines. No I/O.

One request is open at a time, so a death is blamed on the request that caused it. A call that the runtime
waits on leaves the queue in one of two ways: the agent answers it, or the relay does and the agent is told.
"""

from agent.hooks import protocol
from agent.hooks.protocol import ProtocolError
from agent.hooks.relay.backoff import NEVER, Backoff
from agent.hooks.relay.session import METHODS, Body, Call, Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

AWAITED = (protocol.SYNCHRONIZE, protocol.CREATE, protocol.START, protocol.UPDATE, protocol.STOP)
# The share of the runtime's timeout that the agent gets. The rest is for the fallback's answer to arrive.
_TIMEOUT_SHARE = 0.8
# After this many timeouts without a reply, waiting again would only slow down every pod on the node.
HUNG_AFTER = 5
# Some hundred containers' worth. Beyond that a Synchronize is the cheaper way to catch up.
MOST_EVENTS = 1024
MOST_BYTES = 4 << 20
# Of a request, `output` holds this much at a time, so that a Synchronize is in memory only once.
_CHUNK = 96 << 10


class _Entry:
    def __init__(self, kind: int, body: Body, flag: int = 0) -> None:
        self.kind, self.body, self.flag = kind, body, flag
        self.call: Call | None = None  # while the runtime waits
        self.deadline = NEVER
        self.replayed = False
        self.superseded = False  # it is open, but a later entry says all that it does


class AgentQueue:
    """The caller connects when `connect_at` comes, reports what happens, and sends what is in `output`."""

    def __init__(
        self, fallback: "Callable[[int, Body], tuple[int, bytes]]", log: "Callable[[str], None]"
    ) -> None:
        self._fallback, self._log = fallback, log
        self.output = bytearray()
        self.needs_sync = False
        self.bypassed = False
        self.replies = 0  # counts the agent's replies to events, as a sign of its health
        self._queue: list[_Entry] = []
        self._awaited: list[_Entry] = []  # those that have a call, whether queued or open
        self._open: _Entry | None = None
        self._copied = 0  # how much of the open request's body has gone into `output`
        self._opened_at = 0.0
        self._reader: protocol.Reader | None = None
        self._configuration = b""
        self._configured_with: bytes | None = None
        self._retry = Backoff(0.02, 5.0)
        self._reachable = True

    @property
    def connected(self) -> bool:
        return self._reader is not None

    def connect_at(self) -> float:
        return self._retry.ready_at if self._queue and not self.connected else NEVER

    def deadline(self) -> float:
        return min([entry.deadline for entry in self._awaited]) if self._awaited else NEVER

    def silent_since(self) -> float:
        return self._opened_at if self._open else NEVER

    def refill_output(self) -> None:
        """Call it after sending some of `output`."""
        if not self.output and self._open and self._copied < len(self._open.body):
            self.output += memoryview(self._open.body)[self._copied : self._copied + _CHUNK]
            self._copied += _CHUNK

    def backlog(self) -> bytes:
        """For the next relay: as frames, the queued events that the runtime does not wait on."""
        frames: list[Body] = []
        for entry in (self._open, *self._queue):
            if entry and not (entry.call or entry.superseded or entry.kind == protocol.CONFIGURE):
                flag = entry.flag or (protocol.REPLAYED if entry.replayed or entry is self._open else 0)
                frames += protocol.header(entry.kind | flag, len(entry.body)), entry.body
        return b"".join(frames)

    def inherit(self, configuration: bytes, backlog: bytes) -> None:
        """Takes over the last relay's `backlog`."""
        self._configuration = configuration
        if self.bypassed:
            return
        for kind, body in protocol.Reader().feed(backlog):
            self._queue.append(_Entry(kind & protocol.KIND, body, kind & ~protocol.KIND))

    def on_bypass(self, on: bool) -> None:
        """The agent hears nothing while it is on, and catches up from a Synchronize."""
        self.bypassed = on
        self.needs_sync = not on
        if on:
            for entry in self._waiting():
                self._take_call(entry).answer()
            self._queue.clear()
            if self._open:
                self._open.superseded = True

    def has_waiting_call(self, session: Session) -> bool:
        return any(entry.call and entry.call.session is session for entry in self._waiting())

    def submit(self, call: Call, now: float) -> None:
        if self.bypassed:
            self.needs_sync = False
            call.answer()
            return
        self._configuration = call.session.configuration
        if call.kind == protocol.SYNCHRONIZE:
            # The snapshot says all that the backlog would, and has no time to wait behind it.
            self._drop_backlog()
            self.needs_sync = False
        entry = _Entry(call.kind, call.body)
        entry.replayed = call.replayed
        self._queue.append(entry)
        if call.kind in AWAITED:
            self._awaited.append(entry)
            entry.call, entry.deadline = call, now + _TIMEOUT_SHARE * call.timeout
            self._retry.reset()
            if self._open and now - self._opened_at > HUNG_AFTER * call.timeout:
                self._answer_without_agent(entry, "the agent hangs")
        else:
            call.answer()
        if len(self._queue) > 1:
            self._limit_backlog()
        self._advance(now)

    def expire(self, now: float, why: str = "the agent is late") -> None:
        for entry in self._waiting():
            if entry.deadline <= now:
                self._answer_without_agent(entry, why)

    def forget(self, session: Session) -> None:
        """A runtime that loses its plugin carries on as if the open call had succeeded."""
        for entry in self._waiting():
            if entry.call and entry.call.session is session:
                self._queue_outcome(entry, protocol.LET_THROUGH)

    def on_connect(self, now: float) -> None:
        self._reader, self._reachable = protocol.Reader(), True
        self._advance(now)

    def on_unreachable(self, reason: str, now: float) -> None:
        if self._reachable:
            self._log(reason)
        self._reachable = False
        self._retry.fail(now)
        self.expire(NEVER, "the agent is unreachable")

    def on_data(self, data: bytes, now: float) -> None:
        """Close the socket if `connected` is false afterwards."""
        assert self._reader
        try:
            for status, body in self._reader.feed(data):
                if status == protocol.BYE:
                    self._disconnect(now)
                    return
                self._on_reply(status, body)
        except ProtocolError as error:
            self._log(f"hanging up on the agent: {error}")
            self.on_close(now)
        else:
            self._advance(now)

    def on_close(self, now: float) -> None:
        """The connection ended without a BYE."""
        entry = self._open
        if entry and entry.kind != protocol.CONFIGURE and not entry.superseded:
            method = METHODS[entry.kind]
            if not entry.replayed:
                self._log(f"the agent went away during {method}; sending it again")
                entry.replayed = True
            elif entry.call:
                self._answer_without_agent(entry, "the agent went away twice")
            else:
                self._log(f"the agent went away twice during {method}; synchronizing instead")
                entry.superseded = True
                self._ask_for_sync()
        self._disconnect(now)

    def _disconnect(self, now: float) -> None:
        entry, self._open = self._open, None
        if entry:
            self._retry.fail(now)
            if entry.kind != protocol.CONFIGURE and not entry.superseded:
                self._queue.insert(0, entry)
        self._reader = self._configured_with = None
        self.output.clear()

    def _on_reply(self, status: int, body: bytes) -> None:
        entry = self._open
        if entry is None or status not in (protocol.OK, protocol.REFUSED, protocol.NEED_SYNC):
            raise ProtocolError(f"a frame of kind {status} answers no request")
        self._open = None
        if entry.kind != protocol.CONFIGURE:
            self.replies += 1
            self._retry.reset()
        call = self._take_call(entry) if entry.call else None
        if status == protocol.NEED_SYNC:
            # Nothing is queued for it: the snapshot will show what became of this event.
            self._ask_for_sync()
            if call:
                self._answer_from_fallback(call, "the agent has lost its state")
            return
        if call:
            call.answer(status, body)
        # The runtime reports the refusal of a container, but nobody would see these.
        if status == protocol.REFUSED and (entry.kind == protocol.SYNCHRONIZE or not call):
            self._log(f"the agent refused {METHODS[entry.kind]}: {body.decode(errors='replace')}")

    def _advance(self, now: float) -> None:
        """Opens the next request, if none is open."""
        if self._open or not self._queue or not self.connected:
            return
        if self._configured_with != self._configuration:
            self._configured_with = self._configuration
            entry = _Entry(protocol.CONFIGURE, self._configuration)
        else:
            entry = self._queue.pop(0)
        self._open, self._opened_at = entry, now
        flag = entry.flag or (protocol.REPLAYED if entry.replayed else 0)
        self.output += protocol.header(entry.kind | flag, len(entry.body))
        self.output += entry.body[:_CHUNK]
        self._copied = _CHUNK

    def _waiting(self) -> list[_Entry]:
        return self._awaited[:]

    def _take_call(self, entry: _Entry) -> Call:
        call, entry.call = entry.call, None
        assert call
        self._awaited.remove(entry)
        return call

    def _answer_without_agent(self, entry: _Entry, why: str) -> None:
        assert entry.call
        self._answer_from_fallback(entry.call, why)
        self._queue_outcome(entry, protocol.ALREADY_REFUSED if entry.call.refused else protocol.LET_THROUGH)

    def _answer_from_fallback(self, call: Call, why: str) -> None:
        status, body = self._fallback(call.kind, call.body)
        call.answer(status, body)
        outcome = f"refused: {body.decode()}" if call.refused else "let through"
        self._log(f"{why}, so {METHODS[call.kind]} was {outcome}")

    def _queue_outcome(self, entry: _Entry, flag: int) -> None:
        """The runtime has its answer, and the agent gets the event with a flag that says which."""
        self._take_call(entry)
        report = _Entry(entry.kind, entry.body, flag)
        if entry is self._open:
            entry.superseded = True
            self._queue.insert(0, report)
        else:
            self._queue[self._queue.index(entry)] = report

    def _ask_for_sync(self) -> None:
        if not any(entry.kind == protocol.SYNCHRONIZE for entry in self._queue):
            self.needs_sync = True

    def _limit_backlog(self) -> None:
        sizes = [
            len(each.body) for each in self._queue if not each.call and each.kind != protocol.SYNCHRONIZE
        ]
        if len(sizes) > MOST_EVENTS or sum(sizes) > MOST_BYTES:
            self._log(f"the agent is {len(sizes)} events behind; dropping them and synchronizing instead")
            self._drop_backlog()
            self.needs_sync = True

    def _drop_backlog(self) -> None:
        self._queue = [entry for entry in self._queue if entry.call]
