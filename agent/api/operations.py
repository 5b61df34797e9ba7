"""The gRPC service for changing grants by hand."""

import contextlib
import json
from collections.abc import Callable, Iterator

from grpclib import GRPCError, Status

from agent.api import report
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.errors import Refusal
from agent.gen.rpc.bayplan import v1
from agent.placement import kubelet_state, operator_tuning


class Operations(v1.OperationsBase):
    def __init__(self, engine: Engine, doors: Dispatcher, on_call: Callable[[], None]) -> None:
        self._engine, self._doors, self._on_call = engine, doors, on_call

    async def release(self, message: v1.ReleaseRequest) -> v1.Changes:
        with self._call():
            return v1.Changes([self._engine.operations.release(message.container, force=message.force)])

    async def repin(self, message: v1.RepinRequest) -> v1.Changes:
        with self._call():
            return v1.Changes(self._engine.operations.repin(message.container))

    async def tune(self, message: v1.TuneRequest) -> v1.Tuned:
        with self._call():
            if message.reset == bool(message.governor or message.frequency):
                raise Refusal("give a governor, a frequency or both, or else only reset")
            change = None if message.reset else operator_tuning.parse(message.governor, message.frequency)
            grant, outcome = self._engine.operations.tune(message.container, change)
            return v1.Tuned(f"{grant.label}: {outcome}", report.container(self._engine.view, grant))

    async def get_kubelet_state(self, message: v1.GetKubeletStateRequest) -> v1.KubeletState:
        engine, strict = self._engine, message.strict_cpu_reservation
        with self._call():
            if not engine.view.ledger.node_state.synchronized:
                raise Refusal("the agent does not know which containers run; see `bayplan doctor`")
            engine.view.refresh()
            return v1.KubeletState(
                json.dumps(kubelet_state.kubelet_state(engine.view.pools, engine.view.ledger, strict=strict))
            )

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        try:
            if self._engine.view.observing:
                raise Refusal('no grant is real in observe mode; set agent.mode = "apply" first')
            if self._doors.bypassed:
                raise Refusal("the grants are out of date while bypass is on; run `bayplan bypass off` first")
            yield
        except Refusal as refusal:
            raise GRPCError(Status.FAILED_PRECONDITION, str(refusal)) from None
        finally:
            self._on_call()
