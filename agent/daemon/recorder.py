"""Writes the history, the log of decisions and the metrics, in the pauses between events."""

import contextlib
import logging
import math
from collections.abc import Iterator

from agent.daemon import logs
from agent.daemon.metrics import Metrics
from agent.engine.core import Engine
from agent.state import history
from agent.state.history import Repeat

_PAUSE = 0.1  # lets the reply, and the rest of a burst, go first
_BATCH = 8  # entries at a time, so that the next event does not wait for a long list
_CATCH_UP_BATCH = 128  # once so many wait. A stream of events leaves few turns, and must not outrun it.
_METRICS_SOONEST, _METRICS_LATEST = 5, 30  # seconds from one file to the next
_LOOK_SECONDS = 1  # between two looks at the causes of problems that bring no event
_DRIFT_SECONDS = 60  # between two searches for drift

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, engine: Engine) -> None:
        self._view, self._maintenance = engine.view, engine.maintenance
        self._folder = engine.view.paths.state_dir
        self._metrics = Metrics(engine.view)
        self._searched = -math.inf  # when it last looked for drift
        self._causes: object = None  # of the problems in the metrics
        self._failing: set[str] = set()

    async def run(self) -> None:
        import anyio  # an agent that has only made the periodic check calls nothing but `close`

        self._new_entry = anyio.Event()
        self._maintenance.on_log_entry(lambda: self._new_entry.set())
        written = -math.inf  # when the metrics were last written
        due = anyio.current_time() + 1
        while True:
            new_entry = self._new_entry = anyio.Event()
            if not self._maintenance.waiting_log_entries:
                with anyio.CancelScope(deadline=min(due, anyio.current_time() + _LOOK_SECONDS)):
                    await new_entry.wait()
            await anyio.sleep(_PAUSE)
            soon = max(written + _METRICS_SOONEST, anyio.current_time() + 1)
            if soon < due and self._view.problem_causes != self._causes:
                due = soon
            while self._maintenance.waiting_log_entries:
                self._record()
                due = min(due, soon)
                await anyio.sleep(0.001)
            if anyio.current_time() >= due:
                await self._look_for_drift()
                self._write_metrics()
                written = anyio.current_time()
                due = written + _METRICS_LATEST

    def close(self) -> None:
        while self._maintenance.waiting_log_entries:
            self._record()
        self._write_metrics()

    def _record(self) -> None:
        with self._attempt("the history", "make room in paths.state_dir"):
            is_behind = self._maintenance.waiting_log_entries >= _CATCH_UP_BATCH
            entries = self._maintenance.take_log_entries(_CATCH_UP_BATCH if is_behind else _BATCH)
            for entry in entries:
                self._metrics.count(entry.event)
                logs.publish(entry)
            history.append(self._folder, [entry for entry in entries if not isinstance(entry, Repeat)])

    def _write_metrics(self) -> None:
        with self._attempt("the metrics", "check paths.metrics_file, and run `bayplan install` again"):
            self._metrics.write()
        self._causes = self._view.problem_causes

    async def _look_for_drift(self) -> None:
        import anyio

        if anyio.current_time() < self._searched + _DRIFT_SECONDS:
            return
        self._searched = anyio.current_time()
        ids = list(self._view.ledger.grants.rows)
        with self._attempt("the drifted cpusets", "see `bayplan status`"):
            for first in range(0, len(ids), _BATCH):
                self._view.drifted_cpusets(ids[first : first + _BATCH])
                await anyio.sleep(0.001)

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
