"""As much of protobuf's encoding as the relay needs, since the library would double its memory."""

from agent.hooks.channel import ProtocolError

_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def field(number: int, value: int | str | bytes) -> bytes:
    """One encoded field. A message is its fields, joined. Numbers must not be negative."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    data = value.encode(errors="replace") if isinstance(value, str) else value
    return prefix(number, len(data)) + data


def prefix(number: int, length: int) -> bytes:
    """What precedes a field of that length."""
    return _varint(number << 3 | _BYTES) + _varint(length)


def nested(path: tuple[int, ...], value: int | str | bytes) -> bytes:
    """A value inside one message for each number of the path, outermost first."""
    return field(path[0], nested(path[1:], value) if path[1:] else value)


class Message:
    """The top level of an encoded message. A field that is absent, or of another type, reads as empty."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._blobs: dict[int, list[bytes]] = {}
        at = 0
        while at < len(data):
            tag, at = _read_varint(data, at)
            number, encoding = tag >> 3, tag & 7
            if encoding == _VARINT:
                self._numbers[number], at = _read_varint(data, at)
            elif encoding == _BYTES:
                length, at = _read_varint(data, at)
                self._blobs.setdefault(number, []).append(data[at : at + length])
                at += length
            elif encoding in _FIXED_WIDTHS:
                at += _FIXED_WIDTHS[encoding]
            else:
                raise ProtocolError(f"field {number} of a message has the unknown wire type {encoding}")
        if at > len(data):
            raise ProtocolError("a message ends in the middle of a field")

    def number(self, number: int) -> int:
        """The value as a signed 64-bit integer."""
        value = self._numbers.get(number, 0) % 2**64
        return value - 2**64 if value >= 2**63 else value

    def repeated(self, number: int) -> list[bytes]:
        return self._blobs.get(number, [])

    def blob(self, number: int) -> bytes:
        return self._blobs.get(number, [b""])[-1]

    def text(self, number: int) -> str:
        return self.blob(number).decode(errors="replace")

    def child(self, *path: int) -> "Message":
        message = self
        for number in path:
            message = Message(b"".join(message.repeated(number)))
        return message

    def mapping(self, number: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in map(Message, self.repeated(number))}


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[at : at + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    raise ProtocolError("a number in a message has no end")
