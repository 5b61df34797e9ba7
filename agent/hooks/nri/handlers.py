"""The agent's side of the NRI door: a frame from the relay in, a frame out."""

import logging

from google.protobuf.message import DecodeError

from agent.engine.events import Engine
from agent.errors import Refusal, SetupError
from agent.gen import nri_pb2 as nri
from agent.hooks import channel
from agent.hooks.nri import translate
from agent.hooks.nri.briefing import Briefing
from agent.placement.ledger import NRI, PROVISIONAL
from agent.workload import Container, Runtime

# The events at which no request is made for a pod or container, known or not.
_BRIEF = channel.STOP_POD, channel.REMOVE_POD, channel.POST_START, channel.STOP, channel.REMOVE

log = logging.getLogger(__name__)


class Handlers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.briefing = Briefing(engine)

    def handle(self, flagged: int, body: bytes) -> tuple[int, bytes]:
        status, reply = self._decide(flagged, body)
        if self._engine.books.observing and status != channel.NEED_SYNC:
            return channel.OK, b""
        return status, reply

    def _decide(self, flagged: int, body: bytes) -> tuple[int, bytes]:
        kind, flags = flagged & channel.KIND, flagged & ~channel.KIND
        if NRI not in self._engine.ledger.facts.doors and kind not in (
            channel.CONFIGURE,
            channel.SYNCHRONIZE,
        ):
            return channel.NEED_SYNC, b""
        try:
            if flags:  # an earlier reply to this request, and the updates in it, went nowhere
                self._engine.lost(())
            return channel.OK, self._dispatch(kind, flags, body)
        except (Refusal, SetupError) as error:
            return channel.REFUSED, str(error).encode(errors="replace")
        except DecodeError as error:
            log.error("a request of kind %d is malformed: %s", kind, error)
            return channel.REFUSED, b"the request is malformed; see the agent's journal"
        finally:
            self.briefing.refresh()

    def _dispatch(self, kind: int, flags: int, body: bytes) -> bytes:
        engine = self._engine
        answered = flags & (channel.LET_THROUGH | channel.TURNED_AWAY)
        if kind == channel.CONFIGURE:
            greeting = nri.Configure.FromString(body)
            engine.meet(Runtime(greeting.runtime_name, greeting.runtime_version))
            return b""
        if kind == channel.SYNCHRONIZE:
            due = engine.synchronize(*translate.snapshot(nri.Snapshot.FromString(body), self._is_settled))
            if answered:
                engine.lost(due)
            return translate.updates_reply(due)
        event = nri.Event.FromString(body)
        brief = kind in _BRIEF or (kind == channel.START and self._is_settled(event.container.id))
        pod = translate.pod(event.pod, brief=brief)
        if kind == channel.RUN_POD:
            engine.run_pod(pod)
        elif kind == channel.STOP_POD:
            engine.stop_pod(pod)
        elif kind == channel.REMOVE_POD:
            engine.remove_pod(pod)
        else:
            container = translate.container(event.container, pod, brief=brief)
            return self._for_container(kind, answered, container, event.wanted)
        return b""

    def _is_settled(self, container_id: str) -> bool:
        """A provisional grant may expire as the event begins, and any from before observe mode be dropped."""
        ledger = self._engine.ledger
        grant = ledger.grants.rows.get(container_id)
        return grant is not None and grant.phase != PROVISIONAL and ledger.facts.synchronized

    def _for_container(self, kind: int, answered: int, container: Container, wanted: nri.Resources) -> bytes:
        engine = self._engine
        match kind:
            case channel.CREATE if answered:
                engine.missed_create(container, exists=answered == channel.LET_THROUGH)
            case channel.CREATE:
                return translate.create_reply(engine.create(container))
            case channel.POST_CREATE:
                engine.created(container)
            case channel.START:
                engine.start(container)
            case channel.POST_START:
                engine.started(container)
            case channel.UPDATE if answered == channel.TURNED_AWAY:
                engine.missed_update(container, translate.wanted(wanted, container))
            case channel.UPDATE:
                due = engine.update(container, translate.wanted(wanted, container))
                if answered:
                    engine.lost(due)
                return translate.updates_reply(due, container.id)
            case channel.POST_UPDATE:
                engine.updated(container)
            case channel.STOP if not answered:
                return translate.updates_reply(engine.stop(container.id))
            case channel.STOP | channel.REMOVE:
                engine.remove(container.id)
            case _:
                raise Refusal(f"the agent knows no request of kind {kind}; restart bayplan-relay.service")
        return b""
