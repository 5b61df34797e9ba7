"""NRI's two layers of framing, without I/O: a multiplexer whose two channels each carry ttrpc messages."""

from agent.hooks.protocol import ProtocolError

# The multiplexer's connection ids.
PLUGIN_CHANNEL = 1  # the runtime calls us
RUNTIME_CHANNEL = 2  # we call the runtime

REQUEST = 1
RESPONSE = 2

LARGEST_BODY = 4 << 20  # ttrpc's own limit
_LARGEST_FRAME = 16 << 20  # what NRI wrote at most before 0.7; later versions write less
_FRAME_HEADER = 8
_MESSAGE_HEADER = 10
_RUNTIME_BUFFER = 4096


def encode(channel: int, stream: int, kind: int, body: bytes) -> bytes:
    """One message, in one frame or two.

    The runtime reads a message's first frame into a small buffer and drops a plugin whose frame does not fit.
    The rest may have any size, but must not come in many pieces, since its queue of frames is short too.
    """
    message = (len(body) << 48 | stream << 16 | kind << 8).to_bytes(_MESSAGE_HEADER) + body
    if len(message) <= _RUNTIME_BUFFER:
        return _frame(channel, message)
    return _frame(channel, message[:_RUNTIME_BUFFER]) + _frame(channel, message[_RUNTIME_BUFFER:])


def _frame(channel: int, piece: bytes) -> bytes:
    return (channel << 32 | len(piece)).to_bytes(_FRAME_HEADER) + piece


class Decoder:
    """Bytes in, messages out. It is of no further use once it has raised ProtocolError."""

    def __init__(self) -> None:
        self._channels = {PLUGIN_CHANNEL: bytearray(), RUNTIME_CHANNEL: bytearray()}
        self._header = b""  # as much of a frame's as has come
        self._channel = self._left = 0  # of the frame that is coming

    @property
    def is_empty(self) -> bool:
        return not (self._header or self._left or any(self._channels.values()))

    def feed(self, data: bytes) -> list[tuple[int, int, int, bytes]]:
        """The channel, stream, type and body of each message that is now complete."""
        messages: list[tuple[int, int, int, bytes]] = []
        data, self._header = self._header + data, b""
        at, end = 0, len(data)
        while at < end:
            if not self._left:
                if end - at < _FRAME_HEADER:
                    self._header = data[at:]
                    break
                self._channel, self._left = divmod(int.from_bytes(data[at : at + _FRAME_HEADER]), 1 << 32)
                if self._left > _LARGEST_FRAME:
                    raise ProtocolError(
                        f"a frame of {self._left} bytes is above the limit of {_LARGEST_FRAME}"
                    )
                at += _FRAME_HEADER
            piece = data[at : at + self._left]
            at += len(piece)
            self._left -= len(piece)
            if (buffer := self._channels.get(self._channel)) is not None:
                buffer += piece
                self._drain(buffer, messages)
        return messages

    def _drain(self, buffer: bytearray, messages: list[tuple[int, int, int, bytes]]) -> None:
        while len(buffer) >= _MESSAGE_HEADER:
            header = int.from_bytes(buffer[:_MESSAGE_HEADER])
            if (length := header >> 48) > LARGEST_BODY:
                raise ProtocolError(f"a message of {length} bytes is above the limit of {LARGEST_BODY}")
            end = _MESSAGE_HEADER + length
            if len(buffer) < end:
                break
            body = bytes(memoryview(buffer)[_MESSAGE_HEADER:end])
            messages.append((self._channel, header >> 16 & 0xFFFFFFFF, buffer[8], body))
            del buffer[:end]
