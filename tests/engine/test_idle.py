"""The idle exit and the background tasks, on a clock that skips each wait."""

import socket

import anyio
import pytest

from agent.daemon.loop import ServeLoop
from agent.daemon.server import EventServer
from agent.hooks import protocol
from agent.retry import RetryTask
from tests.fakes.clock import run_skipping


def test_the_idle_time_counts_from_the_last_request_and_ends_in_a_bye_frame(host, agent):
    async def main():
        with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as door:
            listener.bind(str(host.folder / "events"))
            listener.listen()
            door.connect(listener.getsockname())
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ServeLoop(EventServer(agent.engine, listener), None).run)
                await anyio.sleep(20)
                door.sendall(protocol.frame(protocol.CONFIGURE))
            return anyio.current_time(), protocol.Reader().feed(door.recv(100))

    assert run_skipping(main) == (pytest.approx(50, abs=0.1), [(protocol.OK, b""), (protocol.BYE, b"")])


@pytest.mark.parametrize(("failures", "times"), [(1, [1, 6]), (9, [1, 6, 26])])
def test_a_retry_task_is_repeated_until_it_is_done_or_out_of_attempts(failures, times):
    done = []

    async def work():
        done.append(anyio.current_time())

    async def main():
        task = RetryTask(lambda: len(done) <= failures, work, (1, 5, 20))
        task.consider()
        assert task.busy
        with anyio.move_on_after(100):
            await task.run()
        assert not task.busy

    run_skipping(main)
    assert done == times
