"""Real plugin processes on real sockets, started as systemd would start them."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import tomlkit

from tests.fakes.cluster import Cluster

ROOT = Path(__file__).parents[2]
SCRIPTED = ["-m", "tests.plugins.scripted"]
SEATS = {"devices": [{"id": f"s{n}", "pool": "seats"} for n in range(3)]}


class Activated:
    """Holds a socket, and starts a process whenever a connection waits and none runs."""

    def __init__(self, path, arguments):
        self.path, self.arguments, self.process, self.starts = Path(path), arguments, None, 0
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(path))
        self.listener.listen()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self):
        while not self._closing.wait(0.01):
            idle = not self.process or self.process.poll() is not None
            if idle and select.select([self.listener], [], [], 0)[0]:
                script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null'
                command = ["sh", "-c", script, "sh", sys.executable, *self.arguments]
                self.starts += 1
                self.process = subprocess.Popen(command, stdin=self.listener, cwd=ROOT)

    def kill(self):
        if process := self.process:
            process.kill()
            process.wait()

    def close(self):
        self._closing.set()
        self._thread.join()
        self.kill()
        self.listener.close()


class PluginCluster(Cluster):
    """A cluster with plugins. `runtime` may be the engine alone, or the relay with a real agent."""

    def __init__(self, host, runtime):
        super().__init__(runtime)
        self.host, self.tables, self.log = host, {}, host.folder / "log"

    def plug(self, name, path):
        (self.host.run / "plugins").mkdir(parents=True, exist_ok=True)
        (self.host.run / f"plugins/{name}.sock").symlink_to(path)

    def unplug(self, name):
        (self.host.run / f"plugins/{name}.sock").unlink()

    def table(self, name, extra="", **keys):
        self.tables[name] = {"user": os.getuid(), "timeout_seconds": 60} | keys
        self.host.configure(extra + "\n" + tomlkit.dumps({"plugins": self.tables}))

    def script(self, rules=None, name="x", extra="", **calls):
        self.table(name, extra, **(rules or {}), config={"log": str(self.log), "list": SEATS} | calls)

    def ask(self, pod, asked="x/seats", cpu=0, **annotations):
        asks = {f"{key}.bayplan": value for key, value in annotations.items()} | {"plugins.bayplan": asked}
        return self.run(pod, cpu, "guaranteed" if cpu else "burstable", asks)

    def refused(self, pod, asked="x/seats", cpu=0, **annotations):
        asks = {f"{key}.bayplan": value for key, value in annotations.items()} | {"plugins.bayplan": asked}
        return self.refusal(pod, cpu, "guaranteed" if cpu else "burstable", asks)

    def variables(self, container):
        return {each.name: each.value for each in self.adjustments[container.id].variables}

    def got(self, container):
        return self.variables(container)["BAYPLAN_PLUGINS"]

    def calls(self, *kinds):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [(kind, request) for kind, request in map(json.loads, lines) if kind in kinds or not kinds]

    def leases(self):
        """What the plugin was asked to allocate and to release, in order."""
        return [
            (kind, request["container"]["pod"], *request.get("devices", ()))
            for kind, request in self.calls("allocate", "release")
        ]

    def run_checks(self):
        """One round of what the agent does in the background."""
        manager = self.runtime.engine.plugins
        for name in manager.due():
            manager.start(name).done.wait()
            manager.collect(name)
