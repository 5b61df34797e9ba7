"""A made-up host, and the agent on it with no process or socket in between."""

import shutil
from pathlib import Path

from agent.config_files import Source
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.environment import Environment
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.state.undo import Undo
from tests.fakes import machines
from tests.fakes.runtime import Refused


class Host:
    """Unless told otherwise, 16 CPUs on 2 nodes with siblings 2k and 2k+1. CPUs 0 and 1 are reserved."""

    def __init__(self, folder, **shape):
        self.folder = Path(folder)
        self.root, self.state, self.run = (self.folder / name for name in ("root", "state", "run"))
        self.config, self.nri = self.folder / "config.toml", self.folder / "nri.sock"
        machines.write_sysfs(self.root, **shape)
        self.boot("first")
        self.configure()

    def configure(self, text=""):
        """`text` goes in conf.d, so it may repeat a table."""
        self.config.write_text(
            f'[paths]\nhost_root = "{self.root}"\nnri_socket = "{self.nri}"\n'
            f'state_dir = "{self.state}"\nrun_dir = "{self.run}"\n[cpu]\nreserved = "0-1"\n'
        )
        machines.put(self.folder, "conf.d/test.new", text)
        (self.folder / "conf.d/test.new").replace(self.folder / "conf.d/test.toml")

    def boot(self, name):
        machines.put(self.root, "proc/sys/kernel/random/boot_id", name)
        shutil.rmtree(self.run, ignore_errors=True)


class Died(BaseException):
    def __init__(self, reply):
        self.reply = reply


class DirectRuntime:
    """Stands in for FakeRuntime and the relay together."""

    def __init__(self, host, name="containerd", version="2.1.0"):
        self.host, self.greeting = host, nri.Configure(runtime_name=name, runtime_version=version)
        self.flags = 0
        self.engine = None
        self.restart_agent()

    def restart_agent(self):
        self.close()
        self.environment = Environment(Source(str(self.host.config)))
        self.engine = Engine(self.environment)
        self.handlers = Dispatcher(self.engine)
        self.call(protocol.CONFIGURE, self.greeting)

    def lose_checkpoint(self):
        self.close()
        for file in (*self.host.run.glob("checkpoint*"), *self.host.state.glob("checkpoint*")):
            file.unlink()
        self.restart_agent()

    def close(self):
        if self.engine:
            self.engine.close()

    def problems(self):
        return [problem.sentence for problem in self.engine.view.problems()]

    def unhealthy_plugins(self):
        return [problem.sentence for problem in self.engine.view.unhealthy_plugins()]

    def undo_records(self):
        """As the next agent would find them."""
        return Undo(str(self.host.run), self.engine.view.ledger.node_state.boot).records

    def call(self, kind, message, die_after_early_reply=False):
        early = []

        def reply_early(body):
            early.append(body)
            if die_after_early_reply:
                raise Died(body)

        status, body = self.handlers.handle(kind | self.flags, message.SerializeToString(), reply_early)
        assert not early or (status, [body]) == (protocol.OK, early), "an early reply was not the final one"
        if status != protocol.OK:
            raise Refused(status, body.decode())
        return body

    def accept(self, pods=(), containers=()):
        snapshot = nri.Snapshot(pods=pods, containers=containers)
        return nri.UpdatesReply.FromString(self.call(protocol.SYNCHRONIZE, snapshot))

    def send(self, event, pod, container=None, wanted=None):
        return self.call(event, nri.Event(pod=pod, container=container, wanted=wanted))
