"""A minimal client of the Kubernetes API."""

import contextlib
import http.client
import json
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from testnode.host import NodeError


class ApiError(NodeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, port: int, credentials: Path, check: Callable[[], None] = lambda: None) -> None:
        """`check` runs before each request, and raises if the node is lost."""
        self._check = check
        self._port = port
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.load_verify_locations(credentials / "tls.crt")
        self._tls.load_cert_chain(credentials / "tls.crt", credentials / "tls.key")

    def request(self, method: str, path: str, body: object = None) -> Any:
        self._check()
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=self._tls, timeout=60)
        try:
            payload = None if body is None else json.dumps(body)
            connection.request(method, path, payload, {"Content-Type": kind})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {path} gave {response.status}: {text}")
        return json.loads(text) if text.startswith("{") else text

    def watch(self, path: str) -> Iterator[Any]:
        """Yield the events of a path that has `watch=1`, until the server ends it."""
        connection = http.client.HTTPSConnection("127.0.0.1", self._port, context=self._tls)
        with contextlib.closing(connection):
            connection.request("GET", path)
            yield from map(json.loads, connection.getresponse())

    def find(self, path: str) -> Any:
        """Return the object at `path`, or None."""
        try:
            return self.request("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def ready(self) -> bool:
        try:
            return bool(self.request("GET", "/readyz") == "ok")
        except (OSError, ApiError):
            return False
