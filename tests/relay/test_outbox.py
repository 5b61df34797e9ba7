"""Deadlines, replays and reconnections, on a clock that the test sets."""

import pytest

from agent.hooks import channel
from agent.hooks.channel import CREATE, LET_THROUGH, REPLAYED, RUN_POD, SYNCHRONIZE, TURNED_AWAY
from agent.hooks.nri import outbox
from agent.hooks.nri.backoff import NEVER, Backoff
from agent.hooks.nri.session import METHODS, Session
from agent.hooks.nri.switchboard import Switchboard
from tests.fakes.runtime import PLUGIN_SERVICE, decode, encode, frames
from tests.relay.kit import container, event, pod

EVENT = event(pod(), container())


class Rig:
    """A switchboard and its outbox, synchronized at time zero with a runtime that waits 2 seconds."""

    def __init__(self) -> None:
        self.now = 0.0
        self.fallback = channel.OK, b"fallback"
        self.outbox = outbox.Outbox(lambda *_: self.fallback, print)
        self.board = Switchboard(self.outbox, print)
        self.connect()
        self.session = self.board.on_connect(self.now)
        self.call(SYNCHRONIZE)
        assert self.drain() == [channel.CONFIGURE, SYNCHRONIZE]

    def call(self, kind: int, body: bytes = EVENT, session: Session | None = None) -> None:
        session = session or self.session
        session.output.clear()
        request = encode([(1, PLUGIN_SERVICE), (2, METHODS[kind]), (3, body)])
        self.board.on_data(session, frames(1, 1, 1, request), self.now)

    def told(self) -> bytes | None:
        """The payload of the reply to the last call, once there is one."""
        return decode(bytes(self.session.output[18:])).get(2, b"") if self.session.output else None

    def connect(self) -> None:
        self.outbox.on_connect(self.now)

    def sent(self) -> list[int]:
        kinds = [kind for kind, _ in channel.Reader().feed(bytes(self.outbox.output))]
        self.outbox.output.clear()
        return kinds

    def reply(self, status: int = channel.OK, body: bytes = b"") -> None:
        self.outbox.output.clear()
        self.outbox.on_data(channel.frame(status, body), self.now)

    def drain(self) -> list[int]:
        """Plays a healthy agent until it is owed nothing."""
        kinds = []
        while sent := self.sent():
            kinds += sent
            self.reply()
        return kinds

    def come_back(self) -> list[int]:
        self.connect()
        assert self.sent() == [channel.CONFIGURE]
        self.reply()
        return self.sent()

    def crash(self) -> list[int]:
        self.outbox.on_close(self.now)
        return self.come_back()

    def lose_state(self) -> None:
        self.call(CREATE)
        self.reply(channel.NEED_SYNC)

    def resynchronize(self) -> Session:
        session = self.board.on_connect(self.now)
        self.call(SYNCHRONIZE, session=session)
        assert self.drain() == [SYNCHRONIZE]
        return session


@pytest.fixture
def rig():
    return Rig()


def test_nothing_is_due_while_idle(rig):
    rig.reply(channel.BYE)
    assert not rig.outbox.connected
    assert rig.outbox.deadline() == rig.outbox.connect_at() == rig.board.dial_at() == NEVER


@pytest.mark.parametrize(("status", "flag"), [(channel.OK, LET_THROUGH), (channel.REFUSED, TURNED_AWAY)])
def test_the_fallback_answers_at_four_fifths_of_the_timeout(rig, status, flag):
    rig.fallback = status, b"fallback"
    rig.call(CREATE)
    rig.outbox.expire(1.59)
    assert rig.told() is None
    rig.outbox.expire(1.6)
    answer = bytes(rig.session.output)
    assert b"fallback" in answer
    rig.call(channel.REMOVE)
    assert rig.drain() == [CREATE, CREATE | flag, channel.REMOVE]
    assert len(rig.session.output) == 18, "the late reply went somewhere"


def test_a_late_request_that_was_never_sent_goes_once(rig):
    rig.call(RUN_POD)
    rig.call(CREATE)
    rig.outbox.expire(2)
    assert rig.drain() == [RUN_POD, CREATE | LET_THROUGH]


def test_a_late_request_is_not_replayed(rig):
    rig.call(CREATE)
    rig.outbox.expire(2)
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
    assert rig.board.dial_at() == 0


def test_neither_a_bye_nor_a_death_during_configure_uses_up_the_replay(rig):
    rig.call(CREATE)
    rig.reply(channel.BYE)
    rig.connect()
    assert rig.crash() == [CREATE]
    assert rig.crash() == [CREATE | REPLAYED]
    rig.reply(channel.OK, b"agent")
    assert rig.told() == b"agent"


@pytest.mark.parametrize("garbage", [channel.frame(99), b"\xff" * 5])
def test_a_bad_frame_from_the_agent_counts_as_its_death(rig, garbage):
    rig.call(CREATE)
    rig.outbox.on_data(garbage, 0)
    assert not rig.outbox.connected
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
    rig.reply(channel.BYE)
    rig.call(RUN_POD)
    for _ in range(20):
        rig.outbox.on_unreachable("absent", 0)
    assert rig.outbox.connect_at() == 5
    rig.call(CREATE)
    assert rig.outbox.connect_at() == 0


def test_the_agent_learns_that_the_runtime_left_without_its_reply(rig):
    rig.call(CREATE)
    rig.board.on_close(rig.session, 0)
    assert rig.drain() == [CREATE, CREATE | LET_THROUGH]


@pytest.mark.parametrize(("count", "size"), [(outbox.MOST_EVENTS, 1), (4, (outbox.MOST_BYTES >> 2) - 10)])
def test_an_overflowing_backlog_gives_way_to_a_synchronize(rig, count, size):
    body = encode([(9, bytes(size))])
    rig.reply(channel.BYE)
    for _ in range(count):
        rig.call(RUN_POD, body)
    assert rig.board.dial_at() == NEVER
    rig.call(RUN_POD, body)
    assert rig.board.dial_at() == 0
    rig.call(channel.STOP_POD)
    rig.call(SYNCHRONIZE, session=rig.board.on_connect(0))
    rig.connect()
    assert rig.drain() == [channel.CONFIGURE, SYNCHRONIZE]
    assert rig.board.dial_at() == NEVER


def test_need_sync_is_ignored_while_a_synchronize_is_on_its_way(rig):
    rig.call(RUN_POD)
    rig.call(SYNCHRONIZE, session=rig.board.on_connect(0))
    rig.reply(channel.NEED_SYNC)
    assert rig.drain() == [SYNCHRONIZE]
    assert rig.board.dial_at() == NEVER


def test_resynchronizations_slow_down(rig):
    times = []
    for _ in range(5):
        rig.lose_state()
        rig.now = max(rig.now, rig.board.dial_at())
        times.append(rig.now)
        rig.session = rig.resynchronize()
    assert times == [0, 0, 1, 3, 7]


def test_a_failed_resynchronization_keeps_the_old_connection_and_is_repeated(rig):
    rig.lose_state()
    successor = rig.board.on_connect(0)
    rig.call(SYNCHRONIZE, session=successor)
    rig.reply(channel.REFUSED, b"no")
    assert successor.finished
    rig.board.on_close(successor, 0)
    assert not rig.session.finished
    assert rig.board.dial_at() == 0


@pytest.mark.parametrize(("status", "passed_on"), [(channel.OK, []), (channel.REFUSED, [channel.UPDATE])])
def test_an_event_on_both_connections_is_a_double_unless_it_was_refused(rig, status, passed_on):
    rig.lose_state()
    successor = rig.resynchronize()
    rig.call(channel.UPDATE)
    rig.reply(status)
    assert not rig.session.finished
    rig.call(channel.UPDATE, event(pod(), container(cpus=4)), successor)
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
