"""Keeps OpenSSL out of the agent, whose sockets are all local. It would be a tenth of its memory.

asyncio, anyio and grpclib import `ssl` in any case, but until a connection asks for TLS they only name its
classes.
"""

import functools
import sys
import types


def replace_ssl() -> None:
    """Call it before any of those is imported."""
    module = sys.modules["ssl"] = types.ModuleType("ssl")
    vars(module)["__getattr__"] = _unused_class


@functools.cache
def _unused_class(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (OSError,), {})  # some are named as errors to catch
