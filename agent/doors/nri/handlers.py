"""The agent's side of the NRI door: a frame from the relay in, a frame out."""

import logging
from collections.abc import Callable
from functools import partial

from google.protobuf.message import DecodeError

from agent.doors.nri import translate
from agent.doors.nri.decoding import decode
from agent.engine.core import Engine
from agent.errors import Refusal, SetupError
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.placement.records import NRI, PROVISIONAL
from agent.state import upgrade
from agent.workload import Container, Runtime

# The events at which no request is made for a pod or container, known or not.
_BRIEF = (
    protocol.UPDATE_POD,
    protocol.STOP_POD,
    protocol.REMOVE_POD,
    protocol.POST_START,
    protocol.STOP,
    protocol.REMOVE,
)

ReplyEarly = Callable[[bytes], None] | None

log = logging.getLogger(__name__)


class Handlers:
    def __init__(self, engine: Engine, outside_pods: Callable[[], list[Container]]) -> None:
        """`outside_pods` finds the containers that a Synchronize has to adopt besides its own."""
        self._engine, self._outside_pods = engine, outside_pods

    def needs_synchronize(self, flagged: int) -> bool:
        """Whether this request has to wait until the runtime has listed its containers."""
        is_handshake = flagged & protocol.KIND in (protocol.CONFIGURE, protocol.SYNCHRONIZE)
        return not is_handshake and NRI not in self._engine.view.ledger.node_state.doors

    def handle(self, flagged: int, body: bytes, reply_early: ReplyEarly = None) -> tuple[int, bytes]:
        if self._engine.view.observing:
            self._answer(flagged, body, None)
            return protocol.OK, b""
        return self._answer(flagged, body, reply_early)

    def _answer(self, flagged: int, body: bytes, early: ReplyEarly) -> tuple[int, bytes]:
        kind, flags = flagged & protocol.KIND, flagged & ~protocol.KIND
        try:
            if flags:  # an earlier reply to this request, and the updates in it, went nowhere
                self._engine.lost_reply()
            return protocol.OK, self._dispatch(kind, flags, body, early)
        except (Refusal, SetupError) as error:
            return protocol.REFUSED, str(error).encode(errors="replace")
        except DecodeError as error:
            log.error("a request of kind %d is malformed: %s", kind, error)
            return protocol.REFUSED, b"the request is malformed; see the agent's journal"

    def _dispatch(self, kind: int, flags: int, body: bytes, early: ReplyEarly) -> bytes:
        engine = self._engine
        answered = flags & (protocol.LET_THROUGH | protocol.ALREADY_REFUSED)
        if kind == protocol.CONFIGURE:
            greeting = decode(nri.Configure, body)
            engine.set_runtime(Runtime(greeting.runtime_name, greeting.runtime_version))
            return b""
        if kind == protocol.SYNCHRONIZE:
            pods, containers = translate.snapshot(decode(nri.Snapshot, body), self._has_request)
            updates = engine.synchronize(pods, [*containers, *self._outside_pods()])
            if answered:
                engine.lost_reply(updates)
            return translate.updates_reply(updates)
        event = decode(nri.Event, body)
        brief = kind in _BRIEF or (kind == protocol.START and self._has_request(event.container.id))
        pod = translate.pod(event.pod, brief=brief)
        if kind == protocol.RUN_POD:
            engine.run_pod(pod, sandbox_runs=True)
        elif kind == protocol.UPDATE_POD:
            engine.update_pod(pod)
        elif kind == protocol.STOP_POD:
            engine.stop_pod(pod)
        elif kind == protocol.REMOVE_POD:
            engine.remove_pod(pod)
        else:
            container = translate.container(event.container, pod, brief=brief)
            return self._for_container(kind, answered, container, event, early)
        return b""

    def _has_request(self, container_id: str) -> bool:
        """A provisional grant may expire as the event begins, and NRI's first list may drop any."""
        ledger = self._engine.view.ledger
        grant = ledger.grants.rows.get(container_id)
        if grant is None or not upgrade.has_request(grant):
            return False
        return grant.phase != PROVISIONAL and NRI in ledger.node_state.doors

    def _for_container(
        self, kind: int, answered: int, container: Container, event: nri.Event, early: ReplyEarly
    ) -> bytes:
        engine = self._engine
        match kind:
            case protocol.CREATE if answered:
                engine.missed_create(container, exists=answered == protocol.LET_THROUGH)
            case protocol.CREATE:
                reply = (lambda created: early(translate.create_reply(created))) if early else None
                return translate.create_reply(engine.create(container, reply_early=reply))
            case protocol.POST_CREATE:
                engine.created(container)
            case protocol.START:
                engine.start(container, partial(early, b"") if early else None)
            case protocol.POST_START:
                engine.started(container)
            case protocol.UPDATE if answered == protocol.ALREADY_REFUSED:
                engine.missed_update(container, translate.wanted(event.wanted, container))
            case protocol.UPDATE if answered:
                engine.passed_update(container, translate.wanted(event.wanted, container))
            case protocol.UPDATE:
                updates = engine.update(container, translate.wanted(event.wanted, container))
                return translate.updates_reply(updates, container.id)
            case protocol.POST_UPDATE:
                engine.updated(container)
            case protocol.STOP if not answered:
                return translate.updates_reply(
                    engine.stop(container.id, partial(early, b"") if early else None)
                )
            case protocol.STOP | protocol.REMOVE:
                engine.remove(container.id)
            case _:
                raise Refusal(f"the agent knows no request of kind {kind}; restart bayplan-relay.service")
        return b""
