"""The way from the runtime to the agent, with all that can happen to a request on it."""

import contextlib

from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from tests.fakes.runtime import Refused
from tests.harm.observation import DISCARDED

# DISCARDED strikes the first reply that can carry updates.
SILENT = "the agent is silent"  # the fallback answers, and the agent is told afterwards
LATE = "the agent answers late"  # the same, but the agent has also acted on the first such request
KILLED = "the agent is killed"  # before that reply is out, so the next agent gets the request again
KILLED_LATER = "the agent is killed after its reply"  # to each event that it answers early
AWAY = "the relay is away"  # all passes unchanged, and a Synchronize follows
ACCIDENTS = DISCARDED, SILENT, LATE, KILLED, KILLED_LATER, AWAY

AGENT, FALLBACK, OTHER = "the agent", "the fallback", "something else"
_WITH_UPDATES = protocol.CREATE, protocol.UPDATE, protocol.STOP


class Failed(Exception):
    """A call to the runtime has failed."""

    def __init__(self, by, why=""):
        super().__init__(by, why)
        self.by, self.why = by, why


class Relay:
    def __init__(self, agent):
        self._agent = agent
        self._fallback = Fallback([str(agent.host.run), str(agent.host.state)], log=lambda _: None)
        self._accident, self._has_struck, self._queue = "", False, []
        self.lost_replies = set()  # by event, those whose updates the agent cannot know to be lost yet

    @contextlib.contextmanager
    def accident(self, name):
        self._accident, self._has_struck = name, False
        yield
        self._accident = ""
        while self._queue:
            self._agent.handlers.handle(*self._queue.pop(0))

    def synchronize(self, pods, containers):
        self.lost_replies.clear()
        self._agent.call(protocol.CONFIGURE, self._agent.greeting)
        return self._agent.accept(pods, containers).updates

    def send(self, kind, pod, container=None, wanted=None):
        """Returns the reply's body. Raises Failed."""
        event = nri.Event(pod=pod, container=container, wanted=wanted)
        accident, body = self._accident, event.SerializeToString()
        strikes = kind in _WITH_UPDATES and not self._has_struck
        self._has_struck |= strikes
        if accident == AWAY:
            return b""
        if accident == LATE and strikes:
            self._queue.append((kind, body))
        if accident == SILENT or (accident == LATE and self._has_struck):
            return self._answer_without_agent(kind, body)
        if accident == KILLED and strikes:
            self._agent.handlers.handle(kind, body)
            self._agent.restart()
            kind |= protocol.REPLAYED
        try:
            if accident == KILLED_LATER:
                return self._agent.call_and_die(kind, event)
            reply = self._agent.call(kind, event)
        except Refused as refusal:
            raise Failed(AGENT, str(refusal)) from None
        if accident == DISCARDED and strikes:
            self.lost_replies.add(kind)
            raise Failed(OTHER, DISCARDED)
        return reply

    def _answer_without_agent(self, kind, body):
        status, reply = self._fallback.answer(kind, body)
        passes = status == protocol.OK
        self._queue.append((kind | (protocol.LET_THROUGH if passes else protocol.ALREADY_REFUSED), body))
        if not passes:
            raise Failed(FALLBACK, reply.decode())
        return reply
