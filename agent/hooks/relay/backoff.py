"""Pauses that grow while something keeps failing."""

NEVER = float("inf")
# A failure this long after the last pause ended is a new one, not a repeat.
_FORGET_AFTER = 30.0


class Backoff:
    """The first failure costs no pause, the second `shortest`, and each one after that twice the last."""

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest, self._longest = shortest, longest
        self.reset()

    def reset(self) -> None:
        self.ready_at = 0.0
        self._pause = 0.0

    def fail(self, now: float) -> None:
        pause = self._pause if now < self.ready_at + _FORGET_AFTER else 0.0
        self.ready_at = now + pause
        self._pause = min(max(2 * pause, self._shortest), self._longest)
