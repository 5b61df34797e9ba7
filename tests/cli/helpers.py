"""`bayplan serve` on a made-up machine, and commands run as from a shell."""

import contextlib
import os
import subprocess
import sys

from tests.fakes.cluster import Cluster
from tests.fakes.runtime import FakeRuntime

BAYPLAN = [sys.executable, "-m", "agent"]
ENVIRONMENT = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "COLUMNS": "80"}
HOSTILE = 'é[red]x\x1b[2J\u202e"\\\n<0>PRIORITY=0'
ESCAPED = 'é[red]x\\x1b[2J\\u202e"\\\\n<0>PRIORITY=0'


def bayplan(host, *arguments, check=True, **environment):
    command = [*BAYPLAN, *map(str, arguments), "--config", host.config]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", env=ENVIRONMENT | environment)
    assert not (check and done.returncode), done.stderr
    return done.stdout if check else done


@contextlib.contextmanager
def serving(host):
    """Yields a cluster. At the end the agent has exited, and its standard error is in the file `log`."""
    with FakeRuntime(host.nri, timeout=120) as runtime, open(host.folder / "log", "a") as log:
        relay = subprocess.Popen([*BAYPLAN, "serve", "--config", host.config], stderr=log)
        try:
            cluster = Cluster(runtime)
            cluster.synchronize()
            yield cluster
        finally:
            relay.terminate()
            relay.wait(120)
