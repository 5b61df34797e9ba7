"""Deadlines, replays and reconnections, on a clock that the test sets."""

import pytest

from agent.hooks import protocol
from agent.hooks.protocol import ALREADY_REFUSED, CREATE, LET_THROUGH, REPLAYED, RUN_POD, SYNCHRONIZE
from agent.hooks.relay import agent_queue
from agent.hooks.relay.backoff import NEVER, Backoff
from agent.hooks.relay.connections import SessionRouter
from agent.hooks.relay.session import METHODS, Session
from tests.fakes.runtime import PLUGIN_SERVICE, decode, encode, frames
from tests.relay.helpers import container, event, pod

EVENT = event(pod(), container())


class RelayCore:
    """A router and the agent's queue, synchronized at time zero with a runtime that waits 2 seconds."""

    def __init__(self) -> None:
        self.now = 0.0
        self.fallback = protocol.OK, b"fallback"
        self.agent_queue = agent_queue.AgentQueue(lambda *_: self.fallback, print)
        self.router = SessionRouter(self.agent_queue, print)
        self.connect()
        self.session = self.router.on_connect(self.now)
        self.call(SYNCHRONIZE)
        assert self.drain() == [protocol.CONFIGURE, SYNCHRONIZE]

    def call(self, kind: int, body: bytes = EVENT, session: Session | None = None) -> None:
        session = session or self.session
        session.output.clear()
        request = encode([(1, PLUGIN_SERVICE), (2, METHODS[kind]), (3, body)])
        self.router.on_data(session, frames(1, 1, 1, request), self.now)

    def runtime_reply(self) -> bytes | None:
        """The payload of the reply to the last call, once there is one."""
        return decode(bytes(self.session.output[18:])).get(2, b"") if self.session.output else None

    def connect(self) -> None:
        self.agent_queue.on_connect(self.now)

    def sent(self) -> list[int]:
        kinds = [kind for kind, _ in protocol.Reader().feed(bytes(self.agent_queue.output))]
        self.agent_queue.output.clear()
        return kinds

    def reply(self, status: int = protocol.OK, body: bytes = b"") -> None:
        self.agent_queue.output.clear()
        self.agent_queue.on_data(protocol.frame(status, body), self.now)

    def drain(self) -> list[int]:
        """Plays a healthy agent until the queue is empty."""
        kinds = []
        while sent := self.sent():
            kinds += sent
            self.reply()
        return kinds

    def reconnect(self) -> list[int]:
        self.connect()
        assert self.sent() == [protocol.CONFIGURE]
        self.reply()
        return self.sent()

    def crash(self) -> list[int]:
        self.agent_queue.on_close(self.now)
        return self.reconnect()

    def lose_state(self) -> None:
        self.call(CREATE)
        self.reply(protocol.NEED_SYNC)

    def resynchronize(self) -> Session:
        session = self.router.on_connect(self.now)
        self.call(SYNCHRONIZE, session=session)
        assert self.drain() == [SYNCHRONIZE]
        return session


@pytest.fixture
def core():
    return RelayCore()


def test_nothing_is_due_while_idle(core):
    core.reply(protocol.BYE)
    assert not core.agent_queue.connected
    assert core.agent_queue.deadline() == core.agent_queue.connect_at() == core.router.connect_at() == NEVER


@pytest.mark.parametrize(
    ("status", "flag"), [(protocol.OK, LET_THROUGH), (protocol.REFUSED, ALREADY_REFUSED)]
)
def test_the_fallback_answers_at_four_fifths_of_the_timeout(core, status, flag):
    core.fallback = status, b"fallback"
    core.call(CREATE)
    core.agent_queue.expire(1.59)
    assert core.runtime_reply() is None
    core.agent_queue.expire(1.6)
    answer = bytes(core.session.output)
    assert b"fallback" in answer
    core.call(protocol.REMOVE)
    assert core.drain() == [CREATE, CREATE | flag, protocol.REMOVE]
    assert len(core.session.output) == 18, "the late reply went somewhere"


def test_a_late_request_that_was_never_sent_goes_once(core):
    core.call(RUN_POD)
    core.call(CREATE)
    core.agent_queue.expire(2)
    assert core.drain() == [RUN_POD, CREATE | LET_THROUGH]


def test_a_late_request_is_not_replayed(core):
    core.call(CREATE)
    core.agent_queue.expire(2)
    assert core.crash() == [CREATE | LET_THROUGH]


def test_a_request_that_kills_every_agent_does_not_block_the_queue(core):
    core.call(CREATE)
    assert core.crash() == [CREATE | REPLAYED]
    assert core.runtime_reply() is None
    assert core.crash() == [CREATE | LET_THROUGH]
    assert core.runtime_reply() == b"fallback"
    core.call(RUN_POD)
    assert core.crash() == [CREATE | LET_THROUGH]
    assert core.crash() == [RUN_POD]
    assert core.router.connect_at() == 0


def test_neither_a_bye_nor_a_death_during_configure_uses_up_the_replay(core):
    core.call(CREATE)
    core.reply(protocol.BYE)
    core.connect()
    assert core.crash() == [CREATE]
    assert core.crash() == [CREATE | REPLAYED]
    core.reply(protocol.OK, b"agent")
    assert core.runtime_reply() == b"agent"


@pytest.mark.parametrize("garbage", [protocol.frame(99), b"\xff" * 5])
def test_a_bad_frame_from_the_agent_counts_as_its_death(core, garbage):
    core.call(CREATE)
    core.agent_queue.on_data(garbage, 0)
    assert not core.agent_queue.connected
    assert core.reconnect() == [CREATE | REPLAYED]


def test_a_hung_agent_is_not_waited_for_until_it_speaks_again(core):
    core.call(RUN_POD)
    core.now = 11
    core.call(CREATE)
    assert core.runtime_reply() == b"fallback"
    assert core.drain() == [RUN_POD, CREATE | LET_THROUGH]
    core.call(CREATE)
    assert core.runtime_reply() is None


def test_an_unreachable_agent_is_tried_slowly_but_at_once_for_a_waiting_container(core):
    core.reply(protocol.BYE)
    core.call(RUN_POD)
    for _ in range(20):
        core.agent_queue.on_unreachable("absent", 0)
    assert core.agent_queue.connect_at() == 5
    core.call(CREATE)
    assert core.agent_queue.connect_at() == 0


def test_the_agent_learns_that_the_runtime_left_without_its_reply(core):
    core.call(CREATE)
    core.router.on_close(core.session, 0)
    assert core.drain() == [CREATE, CREATE | LET_THROUGH]


@pytest.mark.parametrize(
    ("count", "size"), [(agent_queue.MOST_EVENTS, 1), (4, (agent_queue.MOST_BYTES >> 2) - 10)]
)
def test_an_overflowing_backlog_gives_way_to_a_synchronize(core, count, size):
    body = encode([(9, bytes(size))])
    core.reply(protocol.BYE)
    for _ in range(count):
        core.call(RUN_POD, body)
    assert core.router.connect_at() == NEVER
    core.call(RUN_POD, body)
    assert core.router.connect_at() == 0
    core.call(protocol.STOP_POD)
    core.call(SYNCHRONIZE, session=core.router.on_connect(0))
    core.connect()
    assert core.drain() == [protocol.CONFIGURE, SYNCHRONIZE]
    assert core.router.connect_at() == NEVER


def test_need_sync_is_ignored_while_a_synchronize_is_on_its_way(core):
    core.call(RUN_POD)
    core.call(SYNCHRONIZE, session=core.router.on_connect(0))
    core.reply(protocol.NEED_SYNC)
    assert core.drain() == [SYNCHRONIZE]
    assert core.router.connect_at() == NEVER


def test_resynchronizations_slow_down(core):
    times = []
    for _ in range(5):
        core.lose_state()
        core.now = max(core.now, core.router.connect_at())
        times.append(core.now)
        core.session = core.resynchronize()
    assert times == [0, 0, 1, 3, 7]


def test_a_failed_resynchronization_keeps_the_old_connection_and_is_repeated(core):
    core.lose_state()
    successor = core.router.on_connect(0)
    core.call(SYNCHRONIZE, session=successor)
    core.reply(protocol.REFUSED, b"no")
    assert successor.finished
    core.router.on_close(successor, 0)
    assert not core.session.finished
    assert core.router.connect_at() == 0


@pytest.mark.parametrize(("status", "passed_on"), [(protocol.OK, []), (protocol.REFUSED, [protocol.UPDATE])])
def test_an_event_on_both_connections_is_a_duplicate_unless_it_was_refused(core, status, passed_on):
    core.lose_state()
    successor = core.resynchronize()
    core.call(protocol.UPDATE)
    core.reply(status)
    assert not core.session.finished
    core.call(protocol.UPDATE, event(pod(), container(cpus=4)), successor)
    assert core.drain() == passed_on
    assert core.session.finished


def test_there_are_never_three_connections(core):
    first, second, third = core.session, core.resynchronize(), core.resynchronize()
    assert [session.finished for session in (first, second, third)] == [True, False, False]


def test_pauses_double_up_to_a_limit_and_are_forgotten_in_time():
    backoff, pauses = Backoff(1, 5), []
    for now in (0, 0, 1, 3, 7, 12, 100):
        backoff.fail(now)
        pauses.append(backoff.ready_at - now)
    assert pauses == [0, 1, 2, 4, 5, 5, 0]
