"""Waiting for a condition, since no fixed delay suits both KVM and emulation."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(predicate: Callable[[], T | None], what: str, timeout: float = 180, interval: float = 0.5) -> T:
    """Return the predicate's first true result, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(interval)
    return result
