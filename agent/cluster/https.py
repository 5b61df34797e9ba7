"""The heartbeat's requests, with the standard library alone. `kube.py` takes ten times as long to load.

Nothing depends on it: after any failure here, the publisher runs with `kube.py`, and reports what is wrong.
"""

import http.client
import os
import ssl

_TIMEOUT_SECONDS = 5


class Connection:
    """The arguments are those of `credentials.access`. The server's certificate and name are verified."""

    def __init__(
        self,
        host: str,
        port: int,
        headers: dict[str, str],
        authority: str | bytes,
        identity: list[str | bytes],
    ) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in `kube.py`
        context.load_verify_locations(_as_file(authority))
        if identity:
            context.load_cert_chain(*map(_as_file, identity))
        self._connection = http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=context)
        self._headers = headers

    def close(self) -> None:
        self._connection.close()

    def call(self, method: str, path: str, headers: dict[str, str], body: str = "") -> tuple[int, bytes]:
        """The status and the body."""
        self._connection.request(method, path, body or None, self._headers | headers)
        response = self._connection.getresponse()
        return response.status, response.read()


def _as_file(source: str | bytes) -> str:
    """From a path, or from the content."""
    if isinstance(source, str):
        return source
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    os.write(writable, source)
    os.close(writable)
    return f"/proc/self/fd/{readable}"
