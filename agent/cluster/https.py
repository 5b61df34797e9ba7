"""A few requests to the API server with only modules in C. `ssl` and `json` would triple a heartbeat's cost.

Nothing depends on it: after any failure here, the publisher runs with `kube.py`, and reports what is wrong.
"""

import _json
import _socket
import _ssl
import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TIMEOUT_SECONDS = 5
_PARTIAL_CHAIN = 0x80000  # X509_V_FLAG_PARTIAL_CHAIN, as in `kube.py`


class Connection:
    """The arguments are those of `credentials.access`. The server's certificate and name are verified."""

    def __init__(
        self, host: str, port: int, headers: str, authority: str | bytes, identity: list[str | bytes]
    ) -> None:
        context: Any = _ssl._SSLContext(_ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= _PARTIAL_CHAIN
        context.load_verify_locations(_as_file(authority))
        if identity:
            context.load_cert_chain(*map(_as_file, identity))
        self._socket = _connect(host, port)
        self._tls = context._wrap_socket(self._socket, False, host)
        self._tls.do_handshake()
        self._headers, self._buffer = headers, bytearray()

    def close(self) -> None:
        self._socket.close()

    def call(self, method: str, path: str, header: str, body: str = "") -> tuple[int, bytes]:
        """The status and the body. The request must be ASCII."""
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}{header}\r\nContent-Length: {len(body)}\r\n\r\n"
        self._tls.write((head + body).encode("ascii"))
        status, fields = int(self._line().split()[1]), {}
        while line := self._line():
            name, _, value = line.lower().partition(b":")
            fields[name] = value.strip()
        if fields.get(b"transfer-encoding") != b"chunked":
            return status, self._take(int(fields[b"content-length"]))
        chunks = []
        while length := int(self._line(), 16):
            chunks.append(self._take(length))
            self._line()
        self._line()
        return status, b"".join(chunks)

    def _line(self) -> bytes:
        while (end := self._buffer.find(b"\r\n")) < 0:
            self._receive()
        return self._take(end + 2)[:-2]

    def _take(self, length: int) -> bytes:
        while len(self._buffer) < length:
            self._receive()
        taken = bytes(self._buffer[:length])
        del self._buffer[:length]
        return taken

    def _receive(self) -> None:
        if not (data := self._tls.read(1 << 16)):
            raise ConnectionResetError("the server hung up")
        self._buffer += data


class _Socket(_socket.socket):
    """TLS keeps a weak reference, which the type in C does not allow."""


def _connect(host: str, port: int) -> _socket.socket:
    # A name in bytes needs no codec.
    for family, kind, _, _, address in _socket.getaddrinfo(host.encode(), port, 0, _socket.SOCK_STREAM):
        connection = _Socket(family, kind)
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
        if not connection.connect_ex(address):
            return connection
        connection.close()
    raise ConnectionRefusedError(host)


class _JsonOptions:
    strict, object_hook, object_pairs_hook = True, None, None
    parse_int, parse_float, parse_constant = int, float, float


def parse_json(body: bytes) -> "Any":
    options: Any = _JsonOptions
    return _json.make_scanner(options)(body.decode(), 0)[0]


def _as_file(source: str | bytes) -> str:
    """From a path, or from the content."""
    if isinstance(source, str):
        return source
    readable, writable = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    posix.write(writable, source)
    posix.close(writable)
    return f"/proc/self/fd/{readable}"
