"""One relay after another on the same connection, with a fake systemd."""

import os
import signal
from contextlib import closing, suppress

import pytest

from agent.hooks import relay_control
from agent.hooks.protocol import CREATE, LET_THROUGH, NEED_SYNC, REMOVE_POD, REPLAYED, RUN_POD, SYNCHRONIZE
from agent.hooks.relay import replay_log
from tests.fakes.runtime import PATIENCE, PLUGIN_SERVICE, HungUp, encode, frames
from tests.relay.helpers import (
    PINNED,
    Systemd,
    assert_creates,
    container,
    cpus_of,
    event,
    eventually,
    pod,
    synchronize,
    write_rules,
)

EVENT = event(pod(), container())
# Once a path exists, the relay kills itself before or after its next use of the runtime's socket.
KILL_SELF = """
def die(*arguments, real=sockets.{0}):
    if arguments[0].getpeername().endswith("nri.sock") and os.path.exists({2!r}):
        if {1}:
            real(*arguments)
        os.kill(os.getpid(), 9)
    return real(*arguments)
sockets.{0} = die
"""


class Unit:
    """bayplan-relay.service."""

    def __init__(self, systemd, start):
        self.systemd, self._start = systemd, start

    def start(self, changes=""):
        ready, stored = self.systemd.times_ready(), self.systemd.stored()
        changes += "\nconnections._CREATION_SECONDS = 0"
        self.relay = self._start(stored=stored, changes=changes, NOTIFY_SOCKET=self.systemd.address)
        self.wait_until_ready = lambda: eventually(lambda: self.systemd.times_ready() > ready)

    def exit(self):
        assert self.relay.end(signal.SIGHUP) == 0

    def kill(self):
        self.relay.wait_until_asleep()
        self.relay.end(signal.SIGKILL)

    def restart(self, changes=""):
        self.exit()
        self.start(changes)
        self.wait_until_ready()


@pytest.fixture
def unit(home, runtime, agent, start, in_background):
    with closing(Systemd(home)) as systemd:
        unit = Unit(systemd, start)
        unit.start()
        synchronize(runtime, agent, in_background, new_agent=True)
        unit.wait_until_ready()
        yield unit


def test_a_request_that_comes_between_two_relays_is_served_on_the_same_connection(unit, runtime, agent, home):
    [plugin] = runtime.plugins
    for _ in range(3):
        unit.exit()
        assert relay_control.is_connected(str(home))
        stream = plugin.begin("CreateContainer", EVENT, PATIENCE)
        unit.start()
        assert agent.accept().runtime_version == runtime.version
        assert agent.serve(CREATE, body=PINNED) == EVENT
        assert plugin.finish(stream) == PINNED
        unit.wait_until_ready()
        assert len(unit.systemd.stored()) == 3
        assert "connecting" not in unit.relay.log()


def test_the_time_that_a_request_has_waited_counts(unit, runtime, home):
    write_rules(home)
    unit.exit()
    stream = runtime.plugins[0].begin("CreateContainer", EVENT, 3600)
    unit.start("import time; time.monotonic = lambda real=time.monotonic: real() + 3000")
    assert cpus_of(runtime.plugins[0].finish(stream)) == "2-15"


def test_a_restart_waits_for_the_open_request(unit, runtime, agent, in_background):
    unit.restart("relay._RESTART_GRACE = 3600")
    reply = in_background(runtime.send, CREATE, pod(), container())
    agent.accept()
    agent.expect(CREATE)
    unit.relay.process.send_signal(signal.SIGHUP)
    unit.relay.wait_until_asleep()
    agent.reply(body=PINNED)
    assert (reply.result(), unit.relay.process.wait(PATIENCE)) == (PINNED, 0)


def test_a_restart_waits_for_a_reply_that_does_not_fit_the_socket(unit, runtime, agent):
    unit.restart("relay._RESTART_GRACE = 3600")
    [plugin], long = runtime.plugins, bytes(1 << 20)
    stream = plugin.begin("CreateContainer", EVENT, PATIENCE)
    agent.accept()
    agent.serve(CREATE, body=long)
    unit.relay.process.send_signal(signal.SIGHUP)
    assert (plugin.finish(stream), unit.relay.process.wait(PATIENCE)) == (long, 0)


def test_the_agents_queue_is_handed_over_once_and_in_order(unit, runtime, agent, in_background):
    unit.restart("relay._RESTART_GRACE = 0")
    [plugin] = runtime.plugins
    runtime.send(RUN_POD, pod())
    agent.accept()
    agent.expect(RUN_POD)
    plugin.finish(plugin.begin("CreateContainer", EVENT, 0.01))
    runtime.send(REMOVE_POD, pod())
    stream = plugin.begin("CreateContainer", EVENT, PATIENCE)
    unit.relay.wait_until_asleep()
    unit.restart()
    agent.accept()
    for kind in RUN_POD | REPLAYED, CREATE | LET_THROUGH, REMOVE_POD, CREATE | REPLAYED:
        agent.serve(kind, body=PINNED)
    assert plugin.finish(stream) == PINNED
    unit.kill()
    unit.start()
    synchronize(runtime, agent, in_background, new_agent=True)


@pytest.mark.parametrize("how", [Unit.exit, Unit.kill])
@pytest.mark.parametrize("cut", [3, 12, 4104, 5000])
def test_half_a_request_is_handed_over(unit, runtime, agent, how, cut):
    [plugin], body = runtime.plugins, event(pod(), container("x" * 4000))
    data = frames(1, 99, 1, encode([(1, PLUGIN_SERVICE), (2, "CreateContainer"), (3, body)]))
    plugin.write(data[:cut])
    unit.relay.wait_until_asleep()
    how(unit)
    unit.start()
    plugin.write(data[cut:])
    agent.accept()
    assert agent.serve(CREATE, body=PINNED) == body
    assert plugin.finish(99) == PINNED


def test_a_killed_relays_open_request_is_answered_and_then_all_is_synchronized(
    unit, runtime, agent, in_background
):
    reply = in_background(runtime.send, CREATE, pod(), container())
    agent.expect(CREATE)
    unit.kill()
    unit.start()
    agent.accept()
    agent.serve(CREATE | REPLAYED, body=PINNED)
    assert reply.result() == PINNED
    synchronize(runtime, agent, in_background)
    assert_creates(runtime, agent, in_background)


@pytest.mark.parametrize("sent", [False, True])
def test_a_reply_that_may_not_have_been_sent_is_sent_again(unit, runtime, agent, in_background, home, sent):
    unit.restart(KILL_SELF.format("send", sent, str(home)))
    [plugin] = runtime.plugins
    stream = plugin.begin("CreateContainer", EVENT, PATIENCE)
    agent.accept()
    agent.serve(CREATE, body=PINNED)
    assert unit.relay.process.wait(PATIENCE) == -signal.SIGKILL
    unit.start()
    assert [plugin.finish(stream) for _ in range(1 + sent)] == [PINNED] * (1 + sent)


def test_a_connection_at_an_unknown_place_is_closed_at_once(unit, runtime, agent, in_background, home):
    unit.restart(KILL_SELF.format("receive", True, str(home / "now")))
    (home / "now").touch()
    [plugin] = runtime.plugins
    stream = plugin.begin("CreateContainer", EVENT, PATIENCE)
    assert unit.relay.process.wait(PATIENCE) == -signal.SIGKILL
    unit.start()
    with pytest.raises(HungUp):
        plugin.finish(stream)
    assert "in the middle of a message" in unit.relay.log()


@pytest.mark.parametrize("why", ["version", "gone", "going"])
def test_a_connection_of_no_use_gives_way_to_a_new_one(unit, runtime, agent, in_background, start, why):
    unit.exit()
    stored, ready = unit.systemd.stored(), unit.systemd.times_ready()
    if why == "gone":
        runtime.restart()
    if why == "going":  # which systemd does not notice
        runtime.plugins[0].socket.shutdown(1)
    unit.start("handover._PREFIX = 'nri2-'" if why == "version" else "")
    handshake = in_background(runtime.accept)
    agent.accept()
    agent.expect(SYNCHRONIZE)
    assert (unit.systemd.times_ready(), unit.systemd.stored()) == (ready, [])
    agent.reply()
    handshake.result()
    unit.wait_until_ready()
    assert len(unit.systemd.stored()) == len(stored)
    assert_creates(runtime, agent, in_background)
    assert len(runtime.plugins) == 1


def test_a_restart_between_the_two_offers_of_one_event_answers_it_once(unit, runtime, agent, in_background):
    runtime.send(RUN_POD, pod())
    agent.serve(RUN_POD, NEED_SYNC)
    synchronize(runtime, agent, in_background)
    old, new = runtime.plugins
    stream = old.begin("CreateContainer", EVENT, PATIENCE)
    agent.serve(CREATE, body=PINNED)
    assert old.finish(stream) == PINNED
    unit.restart()
    assert new.call("CreateContainer", EVENT, 5) == b""
    with pytest.raises(BlockingIOError):
        agent.listener.setblocking(False)
        agent.listener.accept()


def test_a_stop_closes_the_connection_though_systemd_holds_it(unit, runtime, home):
    copies = [os.dup(descriptor) for _, descriptor in unit.systemd.stored()]
    assert unit.relay.stop() == 0
    assert runtime.plugins[0].socket.recv(1) == b""
    assert (relay_control.is_connected(str(home)), unit.systemd.stored()) == (False, [])
    for copy in copies:
        os.close(copy)


def test_a_replay_log_that_is_cut_off_at_any_page_is_true_or_unknown(monkeypatch):
    class Killed(Exception):
        pass

    def pwrite(descriptor, data, at, real=os.pwrite):
        nonlocal pages
        while data:
            if (pages := pages - 1) < 0:
                raise Killed
            count = real(descriptor, data[: 4096 - at % 4096], at)
            data, at = data[count:], at + count

    monkeypatch.setattr(replay_log.posix, "pwrite", pwrite)
    request, reply, seen = b"q" * 9000, b"r" * 9000, set()
    for limit in range(12):
        record, pages = replay_log.ReplayLog(os.memfd_create("test")), limit
        with suppress(Killed):
            record.after_send(True, 0)
            record.before_read()
            record.after_read(request, 0)
            record.before_send(bytearray(reply), True)
        seen.add(replay_log.ReplayLog(record.descriptor).load()[:2])
        os.close(record.descriptor)
    assert seen == {(0, b""), (1, b""), (1, request), (2, reply)}
