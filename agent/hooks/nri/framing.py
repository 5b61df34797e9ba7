"""NRI's two layers of framing, without I/O: a multiplexer whose two lanes each carry ttrpc messages."""

from agent.hooks.channel import ProtocolError

# The multiplexer's connection ids.
PLUGIN_LANE = 1  # the runtime calls us
RUNTIME_LANE = 2  # we call the runtime

REQUEST = 1
RESPONSE = 2

LARGEST_BODY = 4 << 20  # ttrpc's own limit
_LARGEST_FRAME = 16 << 20  # what NRI wrote at most before 0.7; later versions write less
_FRAME_HEADER = 8
_MESSAGE_HEADER = 10
_RUNTIME_BUFFER = 4096


def encode(lane: int, stream: int, kind: int, body: bytes) -> bytes:
    """One message, in one frame or two.

    The runtime reads a message's first frame into a small buffer and drops a plugin whose frame does not fit.
    The rest may have any size, but must not come in many pieces, since its queue of frames is short too.
    """
    message = b"".join((len(body).to_bytes(4), stream.to_bytes(4), bytes((kind, 0)), body))
    pieces = message[:_RUNTIME_BUFFER], message[_RUNTIME_BUFFER:]
    return b"".join(lane.to_bytes(4) + len(piece).to_bytes(4) + piece for piece in pieces if piece)


class Decoder:
    """Bytes in, messages out. It is of no further use once it has raised ProtocolError."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._lanes = {PLUGIN_LANE: bytearray(), RUNTIME_LANE: bytearray()}

    def feed(self, data: bytes) -> list[tuple[int, int, int, bytes]]:
        """The lane, stream, type and body of each message that is now complete."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _FRAME_HEADER:
            lane, length = int.from_bytes(buffer[:4]), int.from_bytes(buffer[4:8])
            if length > _LARGEST_FRAME:
                raise ProtocolError(f"a frame of {length} bytes is above the limit of {_LARGEST_FRAME}")
            end = _FRAME_HEADER + length
            if len(buffer) < end:
                break
            if lane in self._lanes:
                self._lanes[lane] += memoryview(buffer)[_FRAME_HEADER:end]
                messages += self._drain(lane)
            del buffer[:end]
        return messages

    def _drain(self, lane: int) -> list[tuple[int, int, int, bytes]]:
        buffer, messages = self._lanes[lane], []
        while len(buffer) >= _MESSAGE_HEADER:
            length = int.from_bytes(buffer[:4])
            if length > LARGEST_BODY:
                raise ProtocolError(f"a message of {length} bytes is above the limit of {LARGEST_BODY}")
            end = _MESSAGE_HEADER + length
            if len(buffer) < end:
                break
            body = bytes(memoryview(buffer)[_MESSAGE_HEADER:end])
            messages.append((lane, int.from_bytes(buffer[4:8]), buffer[8], body))
            del buffer[:end]
        return messages
