"""The host's processes behind one node: QEMU, and etcd and the API server, which run natively for speed."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from testnode import cache, commands, credentials, emulation
from testnode.commands import Ports
from testnode.flavours import FLAVOURS
from testnode.host import NodeError
from testnode.image import Parts
from testnode.wait import until


def _free_ports() -> Ports:
    with contextlib.ExitStack() as stack:
        held = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in dataclasses.fields(Ports)
        ]
        return Ports(*(listener.getsockname()[1] for listener in held))


def _start_time(pid: int) -> str | None:
    """Return what tells a live process from a later one with the same pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def _record() -> Path:
    return cache.directory() / "running.json"


@dataclasses.dataclass
class Machine:
    flavour: str
    parts: Parts
    ports: Ports
    folder: Path
    detached: bool
    processes: dict[str, tuple[int, str | None]] = dataclasses.field(default_factory=dict)
    _children: dict[str, subprocess.Popen[bytes]] = dataclasses.field(default_factory=dict)

    @classmethod
    def start(cls, flavour: str, parts: Parts, detached: bool) -> Self:
        """Start the processes. Unless `detached`, they end with this one, however it ends."""
        machine = cls(flavour, parts, _free_ports(), Path(tempfile.mkdtemp(prefix="testnode-")), detached)
        try:
            server = f"https://127.0.0.1:{machine.ports.api}"
            machine.kubeconfig.write_text(credentials.kubeconfig(server, parts.image))
            machine._spawn("qemu", commands.qemu(parts, machine.ports, FLAVOURS[flavour]))
            machine._spawn("etcd", commands.etcd(parts, machine.ports))
            machine._spawn("kube-apiserver", commands.api_server(parts, machine.ports))
            if detached:
                state = {key: getattr(machine, key) for key in ("flavour", "folder", "processes")}
                state |= {"parts": vars(parts), "ports": vars(machine.ports)}
                _record().write_text(json.dumps(state, default=str))
        except BaseException:
            machine.stop()
            raise
        return machine

    @classmethod
    def find(cls) -> Self | None:
        """Return the machine that was left in the background, if there is one."""
        if not _record().exists():
            return None
        state = json.loads(_record().read_text())
        parts = Parts(**{name: Path(path) for name, path in state["parts"].items()})
        ports, folder = Ports(**state["ports"]), Path(state["folder"])
        return cls(state["flavour"], parts, ports, folder, True, state["processes"])

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    def _spawn(self, name: str, command: list[str]) -> None:
        if not self.detached:
            command = ["setpriv", "--pdeathsig", "KILL", *command]
        with (self.folder / f"{name}.log").open("wb") as log:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                start_new_session=True,
            )
        self._children[name] = child
        self.processes[name] = (child.pid, _start_time(child.pid))

    def running(self) -> dict[str, int]:
        return {
            name: pid for name, (pid, since) in self.processes.items() if since and _start_time(pid) == since
        }

    def log(self, name: str) -> str:
        path = self.folder / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def log_tail(self, name: str) -> str:
        return self.log(name)[-6000:]

    def check(self) -> None:
        """Raise if the node is lost, so that nobody waits for it."""
        exited = self.processes.keys() - self.running().keys()
        # Only the process that started QEMU can learn how it ended.
        qemu = self._children.get("qemu")
        qemu_status = qemu.wait() if qemu and "qemu" in exited else None
        console = self.log("console")
        if reason := emulation.fault(qemu_status, console):
            raise emulation.EmulatorFault(reason)
        if "Kernel panic" in console:
            raise NodeError(f"the guest's kernel panicked:\n{self.log_tail('console')}")
        for name in exited:
            raise NodeError(f"{name} has exited:\n{self.log_tail(name)}")

    def stop(self) -> None:
        # Nothing that they hold outlives the run, so a clean shutdown would only take longer.
        for pid in self.running().values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        until(lambda: not self.running(), "the node's processes to end", 30, 0.05)
        for child in self._children.values():
            child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.detached:
            _record().unlink(missing_ok=True)
