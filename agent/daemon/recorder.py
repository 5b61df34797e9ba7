"""Writes the history, the log of decisions and the metrics, in the pauses between events."""

import contextlib
import logging
import math
from collections.abc import Iterator

import anyio

from agent.daemon import logs
from agent.daemon.metrics import Metrics
from agent.engine.core import Engine
from agent.state import history
from agent.state.history import Entry

_PAUSE = 0.1  # lets the reply, and the rest of a burst, go first
_BATCH = 8  # entries at a time, so that the next event does not wait for a long list
_METRICS_SOONEST, _METRICS_LATEST = 5, 30  # seconds from one file to the next
# The kubelet retries a refused container every few seconds, which would soon push all else out.
_REPEAT_SECONDS = 600
_MOST_REFUSALS = 256

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self._maintenance = engine.maintenance
        self._folder = engine.view.paths.state_dir
        self._metrics = Metrics(engine.view)
        self._refusals: dict[tuple[str, ...], float] = {}
        self._failing: set[str] = set()

    async def run(self) -> None:
        self._new_entry = anyio.Event()
        self._maintenance.on_log_entry(lambda: self._new_entry.set())
        written = -math.inf  # when the metrics were last written
        due = anyio.current_time() + 1
        while True:
            new_entry = self._new_entry = anyio.Event()
            if not self._maintenance.has_log_entries:
                with anyio.CancelScope(deadline=due):
                    await new_entry.wait()
            await anyio.sleep(_PAUSE)
            while self._maintenance.has_log_entries:
                self._record()
                due = min(due, max(written + _METRICS_SOONEST, anyio.current_time() + 1))
                await anyio.sleep(0.001)
            if anyio.current_time() >= due:
                self._write_metrics()
                written = anyio.current_time()
                due = written + _METRICS_LATEST

    def close(self) -> None:
        while self._maintenance.has_log_entries:
            self._record()
        self._write_metrics()

    def _record(self) -> None:
        with self._attempt("the history", "make room in paths.state_dir"):
            entries = self._maintenance.take_log_entries(_BATCH)
            for entry in entries:
                self._metrics.count(entry.event)
                logs.publish(entry)
            history.append(self._folder, [entry for entry in entries if not self._is_repeat(entry)])

    def _write_metrics(self) -> None:
        with self._attempt("the metrics", "check paths.metrics_file, and run `bayplan install` again"):
            self._metrics.write()

    def _is_repeat(self, entry: Entry) -> bool:
        container_key = entry.uid, entry.container
        if entry.event != "refused":
            if entry.event in ("granted", "changed") and self._refusals:
                self._refusals = {
                    key: when for key, when in self._refusals.items() if key[:2] != container_key
                }
            return False
        key = (*container_key, entry.message)
        if 0 <= entry.time - self._refusals.get(key, 0) < _REPEAT_SECONDS:
            return True
        if len(self._refusals) >= _MOST_REFUSALS:
            self._refusals.clear()
        self._refusals[key] = entry.time
        return False

    @contextlib.contextmanager
    def _attempt(self, what: str, remedy: str) -> Iterator[None]:
        """A failure to write must not end the agent. It is logged when it begins."""
        try:
            yield
        except Exception as error:
            if what not in self._failing:
                bug = not isinstance(error, OSError)
                advice = "please report this" if bug else remedy
                log.warning("cannot write %s: %s; %s", what, error, advice, exc_info=bug)
            self._failing.add(what)
        else:
            self._failing.discard(what)
