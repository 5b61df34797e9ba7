"""One connection to the runtime, without I/O: it registers, and turns any NRI version's calls into ours."""

from agent.hooks import channel
from agent.hooks.channel import ProtocolError
from agent.hooks.nri import framing
from agent.hooks.nri.wire import Message, field

NAME = "bayplan"
INDEX = "50"
# Events 1 to 11. A runtime hangs up on a bit that it does not know, and older ones know no more.
MASK = 0x7FF

_PLUGIN_SERVICE = "nri.pkg.api.v1alpha1.Plugin"
_RUNTIME_SERVICE = "nri.pkg.api.v1alpha1.Runtime"
_UNKNOWN, _UNIMPLEMENTED = 2, 12
_DEFAULT_TIMEOUT = 2.0

METHODS = {
    channel.RUN_POD: "RunPodSandbox",
    channel.STOP_POD: "StopPodSandbox",
    channel.REMOVE_POD: "RemovePodSandbox",
    channel.CREATE: "CreateContainer",
    channel.POST_CREATE: "PostCreateContainer",
    channel.START: "StartContainer",
    channel.POST_START: "PostStartContainer",
    channel.UPDATE: "UpdateContainer",
    channel.POST_UPDATE: "PostUpdateContainer",
    channel.STOP: "StopContainer",
    channel.REMOVE: "RemoveContainer",
    channel.CONFIGURE: "Configure",
    channel.SYNCHRONIZE: "Synchronize",
}
_KINDS = {method: kind for kind, method in METHODS.items()}
_OWN_CALL_ONLY = (channel.CREATE, channel.UPDATE, channel.STOP, channel.CONFIGURE, channel.SYNCHRONIZE)


class Call:
    """A request that the runtime waits on for `timeout` seconds. Kind and body are the channel's."""

    def __init__(self, session: "Session", stream: int, kind: int, body: bytes, timeout: float) -> None:
        self.session, self.stream, self.kind, self.body, self.timeout = session, stream, kind, body, timeout
        self.refused = False

    def answer(self, status: int = channel.OK, body: bytes = b"") -> None:
        """Takes a reply in the channel's terms: OK and NRI's reply, or REFUSED and a sentence."""
        self.refused = status != channel.OK
        if self.refused:
            # The runtime cannot decode a status that is not UTF-8.
            self.session.fail(self.stream, _UNKNOWN, f"{NAME}: {body.decode(errors='replace')}")
        else:
            self.session.succeed(self.stream, body)
        if self.kind == channel.SYNCHRONIZE:
            self.session.synchronized = not self.refused
            # The runtime may leave the socket open, but it will never send an event on it.
            self.session.finished = self.refused


class Session:
    """Feed it what the runtime sends, and send what gathers in `output`."""

    def __init__(self) -> None:
        self.configuration = b""
        self.runtime = "the runtime"
        self.synchronized = False
        self.finished = False  # the connection is to be closed
        self._decoder = framing.Decoder()
        self._timeout = _DEFAULT_TIMEOUT
        self._snapshot = bytearray()
        identity = field(1, NAME) + field(2, INDEX)
        request = field(1, _RUNTIME_SERVICE) + field(2, "RegisterPlugin") + field(3, identity)
        self.output = bytearray(framing.encode(framing.RUNTIME_LANE, 1, framing.REQUEST, request))

    def feed(self, data: bytes) -> list[Call]:
        """The calls that are the caller's to answer. Raises ProtocolError if the connection must end."""
        calls = []
        for lane, stream, kind, body in self._decoder.feed(data):
            if (lane, kind) == (framing.RUNTIME_LANE, framing.RESPONSE):
                status = Message(body).child(1)
                if status.number(1):
                    raise ProtocolError(f"the registration was refused with {status.text(2)!r}")
            elif (lane, kind) != (framing.PLUGIN_LANE, framing.REQUEST):
                raise ProtocolError(f"a message of type {kind} has no place on connection {lane}")
            elif call := self._dispatch(stream, Message(body)):
                calls.append(call)
        return calls

    def succeed(self, stream: int, reply: bytes = b"") -> None:
        self._respond(stream, field(2, reply) if reply else b"")

    def fail(self, stream: int, code: int, message: str) -> None:
        self._respond(stream, field(1, field(1, code) + field(2, message)))

    def _respond(self, stream: int, response: bytes) -> None:
        self.output += framing.encode(framing.PLUGIN_LANE, stream, framing.RESPONSE, response)

    def _dispatch(self, stream: int, request: Message) -> Call | None:
        service, method, body = request.text(1), request.text(2), request.blob(3)
        kind = _KINDS.get(method, 0)
        if service != _PLUGIN_SERVICE or not (kind or method in ("StateChange", "Shutdown")):
            self.fail(stream, _UNIMPLEMENTED, f"{NAME} has no method {service[:80]}/{method[:80]}")
            return None
        message = Message(body)
        if kind == channel.CONFIGURE:
            self._configure(message, body)
            self.succeed(stream, field(2, MASK))
            return None
        if kind == channel.SYNCHRONIZE:
            self._gather(message)
            if message.number(3):
                self.succeed(stream, field(2, True))
                return None
            body, self._snapshot = bytes(self._snapshot), bytearray()
        elif method == "StateChange" and message.number(1) not in _OWN_CALL_ONLY:
            kind = message.number(1)
            body = b"".join(field(at - 1, part) for at in (2, 3) for part in message.repeated(at))
        if kind not in METHODS:
            self.succeed(stream)
            return None
        # The request states the time left, which for Synchronize is less with every piece.
        stated = request.number(4) / 1e9
        return Call(self, stream, kind, body, stated if stated > 0 else self._timeout)

    def _configure(self, message: Message, body: bytes) -> None:
        self.configuration = body
        self.runtime = f"{message.text(2)} {message.text(3)}".strip() or self.runtime
        if message.number(5) > 0:
            self._timeout = message.number(5) / 1000

    def _gather(self, piece: Message) -> None:
        for number in (1, 2):
            for item in piece.repeated(number):
                self._snapshot += field(number, item)
        if len(self._snapshot) > channel.LARGEST:
            raise ProtocolError(f"a Synchronize is above the limit of {channel.LARGEST} bytes")
