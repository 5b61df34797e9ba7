"""From passed sockets and a configuration file to a running service."""

import contextlib
import fcntl
import gc
import logging
import os
from collections.abc import Iterator

import anyio

from agent.daemon import activation, logs
from agent.daemon.recorder import Recorder
from agent.daemon.service import Service
from agent.engine.events import Engine
from agent.engine.surroundings import Surroundings
from agent.errors import SetupError
from agent.policy.config_files import Source

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    logs.set_up()
    try:
        if len(arguments) != 2 or arguments[0] != "--config":
            raise SetupError("the agent takes --config FILE and nothing else")
        sockets = activation.passed_sockets()
        source = Source(arguments[1])
        with _only_agent(source.paths.run_dir):
            source.remember()
            engine = Engine(Surroundings(source))
            service = Service(engine, sockets.get("events"), sockets.get("control"))
            with (
                contextlib.closing(engine.books.checkpoint),
                contextlib.closing(Recorder(engine)) as recorder,
            ):
                anyio.run(_serve, service, recorder)
    except SetupError as error:
        log.error("%s", error)
        return 1
    return 0


async def _serve(service: Service, recorder: Recorder) -> None:
    # Only now, since anyio imports its backend when it is run.
    gc.freeze()
    gc.enable()
    async with anyio.create_task_group() as tasks:
        await tasks.start(activation.on_termination, service.leave)
        if parent := os.environ.get("BAYPLAN_PARENT"):
            tasks.start_soon(activation.on_exit_of_parent, int(parent), service.leave)
        tasks.start_soon(recorder.run)
        activation.notify("READY=1")
        tasks.start_soon(activation.show_life)
        await service.run()
        tasks.cancel_scope.cancel()


@contextlib.contextmanager
def _only_agent(run_dir: str) -> Iterator[None]:
    """Waits for a predecessor that is on its way out. Two agents would give the same CPUs out twice."""
    try:
        os.makedirs(run_dir, mode=0o700, exist_ok=True)
        lock = os.open(os.path.join(run_dir, "agent.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"{error.filename}: {error.strerror}; make paths.run_dir writable") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
