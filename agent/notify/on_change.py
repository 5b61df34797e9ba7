"""Runs and records the notifiers with which a container has subscribed to its CPUs."""

import logging
import os
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from agent import cri
from agent.engine.view import View
from agent.errors import Refusal, SetupError
from agent.gen.rpc.bayplan.v1 import Notification, NotifierResult, NotifyScope
from agent.notify import runner
from agent.notify.records import Records
from agent.notify.runner import Runner, Target
from agent.placement.records import Grant
from agent.policy import annotations, notifiers

# A command that floods its output, or leaves a child holding it open, never has a known outcome.
MOST_RUNS = 3

log = logging.getLogger(__name__)


class OnChangeNotifier:
    def __init__(self, view: View) -> None:
        self._view = view
        # By namespace, so that one tenant's slow commands do not hold up another's.
        self._runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()
        self._records = Records(view.paths.state_dir)
        self._unknown_runs: dict[str, int] = {}  # runs in a row with no known outcome, by container id

    async def notify(self, grant: Grant, why_too_early: Callable[[Grant], str]) -> str:
        """Returns why it should be tried again. A notifier that has run and failed is no such reason."""
        namespace_runner = self._runners.setdefault(grant.namespace, Runner(self._view))
        try:
            async with runner.connect(self._view) as runtime:
                pod = await runtime.sandbox(grant.sandbox)
                target = Target(grant.namespace, grant.pod, grant.name, grant.id, pod.runtime_handler)
                for name, notifier in annotations.declared_notifiers(pod.annotations, grant.name).items():
                    if not notifier.on:
                        continue
                    if why := why_too_early(grant):  # another change has begun during a wait
                        return why
                    result = await namespace_runner.run(runtime, target, name, notifier)
                    await self._record(name, result)
                    if result.outcome == runner.UNKNOWN:
                        self._unknown_runs[grant.id] = self._unknown_runs.get(grant.id, 0) + 1
                        if self._unknown_runs[grant.id] < MOST_RUNS:
                            return result.message
        except (cri.Gone, Refusal) as error:
            log.warning("%s: its notifiers cannot run: %s", grant.label, error)
        except SetupError as error:
            return str(error)
        self._unknown_runs.pop(grant.id, None)
        return ""

    async def _record(self, name: str, result: NotifierResult) -> None:
        identifier = f"{notifiers.CPUS}-{os.urandom(8).hex()}"
        scope = NotifyScope(namespace=result.namespace, pod=result.pod, container=result.container)
        began = time.time() - result.seconds
        try:
            await self._records.add(
                Notification(identifier, name, notifiers.CPUS, scope, began, pods_matched=1, results=[result])
            )
        except SetupError as error:
            log.error("a notifier's result is not on record: %s", error)
