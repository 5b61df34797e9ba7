"""Background work that is retried a few times, and that the idle exit waits for."""

from collections.abc import Awaitable, Callable, Sequence

import anyio


class RetryTask:
    """Runs `work` after each of the delays, while it is needed. A new need starts the series over."""

    def __init__(
        self, needed: Callable[[], bool], work: Callable[[], Awaitable[None]], delays: Sequence[float]
    ) -> None:
        self._needed, self._work, self._delays = needed, work, delays
        self._left: list[float] = []
        self._wake: anyio.Event | None = None
        self.busy = False

    def consider(self) -> None:
        if self._needed():
            self._left = list(self._delays)
            self.busy = True
            if self._wake:
                self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake = anyio.Event()
            if not (self._left and self._needed()):
                self.busy = False
                await self._wake.wait()
                continue
            delay = self._left.pop(0)
            # The shortest wait is never cut short, or a stream of events would put the work off for ever.
            await anyio.sleep(self._delays[0])
            with anyio.move_on_after(delay - self._delays[0]):
                await self._wake.wait()
            if self._needed():
                await self._work()
