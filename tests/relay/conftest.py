import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.fakes.runtime import PATIENCE, FakeRuntime
from tests.relay.helpers import Agent, RelayProcess, synchronize


@pytest.fixture
def home():
    """Short enough for a socket's path, which pytest's own directories need not be."""
    with tempfile.TemporaryDirectory(prefix="relay-") as directory:
        yield Path(directory)


@pytest.fixture
def runtime(home):
    with FakeRuntime(home / "nri.sock", timeout=PATIENCE) as runtime:
        yield runtime


@pytest.fixture
def agent(home):
    with closing(Agent(home)) as agent:
        yield agent


@pytest.fixture
def start(home):
    relays = []

    def start(*arguments, **options) -> RelayProcess:
        relays.append(RelayProcess(home, home / f"log{len(relays)}", *arguments, **options))
        return relays[-1]

    yield start
    for relay in relays:
        relay.stop()
        print(relay.log())
    assert not any("Traceback" in relay.log() for relay in relays)


@pytest.fixture
def in_background():
    """Runs one of the runtime's blocking calls while the test plays the agent."""
    pool = ThreadPoolExecutor(1)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def relay(runtime, agent, start, in_background):
    """A relay that is synchronized, and connected to the agent."""
    relay = start()
    synchronize(runtime, agent, in_background, new_agent=True)
    return relay
