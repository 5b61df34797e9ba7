"""Deadlines, replays and reconnections, on a clock that the test sets."""

import pytest

from agent.hooks import protocol
from agent.hooks.protocol import CREATE, LET_THROUGH, REPLAYED, RUN_POD, SYNCHRONIZE, TURNED_AWAY
from agent.hooks.relay import agent_queue
from agent.hooks.relay.backoff import NEVER, Backoff
from agent.hooks.relay.connections import RuntimeConnections
from agent.hooks.relay.session import METHODS, Session
from tests.fakes.runtime import PLUGIN_SERVICE, decode, encode, frames
from tests.relay.helpers import container, event, pod

EVENT = event(pod(), container())


class PureNode:
    """A switchboard and its outbox, synchronized at time zero with a runtime that waits 2 seconds."""

    def __init__(self) -> None:
        self.now = 0.0
        self.fallback = protocol.OK, b"fallback"
        self.agent_queue = agent_queue.AgentQueue(lambda *_: self.fallback, print)
        self.connections = RuntimeConnections(self.agent_queue, print)
        self.connect()
        self.session = self.connections.on_connect(self.now)
        self.call(SYNCHRONIZE)
        assert self.drain() == [protocol.CONFIGURE, SYNCHRONIZE]

    def call(self, kind: int, body: bytes = EVENT, session: Session | None = None) -> None:
        session = session or self.session
        session.output.clear()
        request = encode([(1, PLUGIN_SERVICE), (2, METHODS[kind]), (3, body)])
        self.connections.on_data(session, frames(1, 1, 1, request), self.now)

    def told(self) -> bytes | None:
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
        """Plays a healthy agent until it is owed nothing."""
        kinds = []
        while sent := self.sent():
            kinds += sent
            self.reply()
        return kinds

    def come_back(self) -> list[int]:
        self.connect()
        assert self.sent() == [protocol.CONFIGURE]
        self.reply()
        return self.sent()

    def crash(self) -> list[int]:
        self.agent_queue.on_close(self.now)
        return self.come_back()

    def lose_state(self) -> None:
        self.call(CREATE)
        self.reply(protocol.NEED_SYNC)

    def resynchronize(self) -> Session:
        session = self.connections.on_connect(self.now)
        self.call(SYNCHRONIZE, session=session)
        assert self.drain() == [SYNCHRONIZE]
        return session


@pytest.fixture
def rig():
    return PureNode()


def test_nothing_is_due_while_idle(rig):
    rig.reply(protocol.BYE)
    assert not rig.agent_queue.connected
    assert rig.agent_queue.deadline() == rig.agent_queue.connect_at() == rig.connections.dial_at() == NEVER


@pytest.mark.parametrize(("status", "flag"), [(protocol.OK, LET_THROUGH), (protocol.REFUSED, TURNED_AWAY)])
def test_the_fallback_answers_at_four_fifths_of_the_timeout(rig, status, flag):
    rig.fallback = status, b"fallback"
    rig.call(CREATE)
    rig.agent_queue.expire(1.59)
    assert rig.told() is None
    rig.agent_queue.expire(1.6)
    answer = bytes(rig.session.output)
    assert b"fallback" in answer
    rig.call(protocol.REMOVE)
    assert rig.drain() == [CREATE, CREATE | flag, protocol.REMOVE]
    assert len(rig.session.output) == 18, "the late reply went somewhere"


def test_a_late_request_that_was_never_sent_goes_once(rig):
    rig.call(RUN_POD)
    rig.call(CREATE)
    rig.agent_queue.expire(2)
    assert rig.drain() == [RUN_POD, CREATE | LET_THROUGH]


def test_a_late_request_is_not_replayed(rig):
    rig.call(CREATE)
    rig.agent_queue.expire(2)
    assert rig.crash() == [CREATE | LET_THROUGH]


def test_a_request_that_kills_every_agent_does_not_block_the_queue(rig):
    rig.call(CREATE)
    assert rig.crash() == [CREATE | REPLAYED]
    assert rig.told() is None
    assert rig.crash() == [CREATE | LET_THROUGH]
    assert rig.told() == b"fallback"
    rig.call(RUN_POD)
    assert rig.crash() == [CREATE | LET_THROUGH]
    assert rig.crash() == [RUN_POD]
    assert rig.connections.dial_at() == 0


def test_neither_a_bye_nor_a_death_during_configure_uses_up_the_replay(rig):
    rig.call(CREATE)
    rig.reply(protocol.BYE)
    rig.connect()
    assert rig.crash() == [CREATE]
    assert rig.crash() == [CREATE | REPLAYED]
    rig.reply(protocol.OK, b"agent")
    assert rig.told() == b"agent"


@pytest.mark.parametrize("garbage", [protocol.frame(99), b"\xff" * 5])
def test_a_bad_frame_from_the_agent_counts_as_its_death(rig, garbage):
    rig.call(CREATE)
    rig.agent_queue.on_data(garbage, 0)
    assert not rig.agent_queue.connected
    assert rig.come_back() == [CREATE | REPLAYED]


def test_a_hung_agent_is_not_waited_for_until_it_speaks_again(rig):
    rig.call(RUN_POD)
    rig.now = 11
    rig.call(CREATE)
    assert rig.told() == b"fallback"
    assert rig.drain() == [RUN_POD, CREATE | LET_THROUGH]
    rig.call(CREATE)
    assert rig.told() is None


def test_an_unreachable_agent_is_tried_slowly_but_at_once_for_a_waiting_container(rig):
    rig.reply(protocol.BYE)
    rig.call(RUN_POD)
    for _ in range(20):
        rig.agent_queue.on_unreachable("absent", 0)
    assert rig.agent_queue.connect_at() == 5
    rig.call(CREATE)
    assert rig.agent_queue.connect_at() == 0


def test_the_agent_learns_that_the_runtime_left_without_its_reply(rig):
    rig.call(CREATE)
    rig.connections.on_close(rig.session, 0)
    assert rig.drain() == [CREATE, CREATE | LET_THROUGH]


@pytest.mark.parametrize(
    ("count", "size"), [(agent_queue.MOST_EVENTS, 1), (4, (agent_queue.MOST_BYTES >> 2) - 10)]
)
def test_an_overflowing_backlog_gives_way_to_a_synchronize(rig, count, size):
    body = encode([(9, bytes(size))])
    rig.reply(protocol.BYE)
    for _ in range(count):
        rig.call(RUN_POD, body)
    assert rig.connections.dial_at() == NEVER
    rig.call(RUN_POD, body)
    assert rig.connections.dial_at() == 0
    rig.call(protocol.STOP_POD)
    rig.call(SYNCHRONIZE, session=rig.connections.on_connect(0))
    rig.connect()
    assert rig.drain() == [protocol.CONFIGURE, SYNCHRONIZE]
    assert rig.connections.dial_at() == NEVER


def test_need_sync_is_ignored_while_a_synchronize_is_on_its_way(rig):
    rig.call(RUN_POD)
    rig.call(SYNCHRONIZE, session=rig.connections.on_connect(0))
    rig.reply(protocol.NEED_SYNC)
    assert rig.drain() == [SYNCHRONIZE]
    assert rig.connections.dial_at() == NEVER


def test_resynchronizations_slow_down(rig):
    times = []
    for _ in range(5):
        rig.lose_state()
        rig.now = max(rig.now, rig.connections.dial_at())
        times.append(rig.now)
        rig.session = rig.resynchronize()
    assert times == [0, 0, 1, 3, 7]


def test_a_failed_resynchronization_keeps_the_old_connection_and_is_repeated(rig):
    rig.lose_state()
    successor = rig.connections.on_connect(0)
    rig.call(SYNCHRONIZE, session=successor)
    rig.reply(protocol.REFUSED, b"no")
    assert successor.finished
    rig.connections.on_close(successor, 0)
    assert not rig.session.finished
    assert rig.connections.dial_at() == 0


@pytest.mark.parametrize(("status", "passed_on"), [(protocol.OK, []), (protocol.REFUSED, [protocol.UPDATE])])
def test_an_event_on_both_connections_is_a_double_unless_it_was_refused(rig, status, passed_on):
    rig.lose_state()
    successor = rig.resynchronize()
    rig.call(protocol.UPDATE)
    rig.reply(status)
    assert not rig.session.finished
    rig.call(protocol.UPDATE, event(pod(), container(cpus=4)), successor)
    assert rig.drain() == passed_on
    assert rig.session.finished


def test_there_are_never_three_connections(rig):
    first, second, third = rig.session, rig.resynchronize(), rig.resynchronize()
    assert [session.finished for session in (first, second, third)] == [True, False, False]


def test_pauses_double_up_to_a_limit_and_are_forgotten_in_time():
    backoff, pauses = Backoff(1, 5), []
    for now in (0, 0, 1, 3, 7, 12, 100):
        backoff.fail(now)
        pauses.append(backoff.ready_at - now)
    assert pauses == [0, 1, 2, 4, 5, 5, 0]
