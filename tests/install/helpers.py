"""A node in a folder, with systemd and the runtimes replaced by fakes."""

import asyncio
import os
import socketserver
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler

from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from agent.doors import installed_doors
from agent.errors import SetupError
from agent.gen.rpc.runtime.v1 import Nothing, Sandbox, SandboxReply, Which
from agent.host import runtime_marks
from agent.install import (
    containerd,
    containerd_files,
    containerd_text,
    crio,
    hooks,
    installer,
    k3s,
    podman,
    restarting,
    systemctl,
    templates,
    uninstaller,
)
from agent.install.containerd_text import CRI, NRI, SHIM
from tests.fakes.host import Host

RUNTIMES = f'plugins."{CRI[2]}".containerd.runtimes'
# `config dump`. As in containerd 1.x, a later file replaces a plugin's whole table.
CONTAINERD = """
import glob, json, os, sys, tomllib

def merged(base, more):
    both = {k: merged(base[k], v) for k, v in more.items() if isinstance(base.get(k), dict)}
    return base | more | both

def inline(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"{json.dumps(k)} = {inline(v)}" for k, v in value.items()) + "}"

pending, plugins = [sys.argv[2]], {}
for name in pending:
    file = tomllib.loads(open(name).read())
    plugins |= file.get("plugins", {})
    for pattern in file.get("imports", ()):
        pending += sorted(glob.glob(os.path.join(os.path.dirname(name), pattern)))
print("version =", 3 if DEFAULTS.pop("is_2", False) else 2)
print("plugins =", inline(merged(DEFAULTS, plugins)))
"""
OLD = {NRI: {"disable": True}}
NEW = {NRI: {"disable": False, "default_validator": {"enable": False, "required_plugins": []}}}


def script(path, body="", interpreter="/bin/sh"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{body}\n")
    path.chmod(0o755)
    return str(path)


def handlers(path):
    tables = containerd_text.handlers(tomllib.loads(path.read_text()))
    return {name: containerd_text.Handler.of(table) for name, table in tables.items()}


class Cri:
    """The runtime's socket."""

    def __init__(self, path):
        self.answers, self.annotations = lambda: True, {}
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(self._start(str(path)))
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    async def _start(self, path):
        await (server := Server([self])).start(path=path)
        return server

    def __mapping__(self):
        calls = (
            ("Version", self._version, Nothing, Nothing),
            ("PodSandboxStatus", self._pod, Which, SandboxReply),
        )
        return {
            f"/runtime.v1.RuntimeService/{name}": Handler(method, Cardinality.UNARY_UNARY, *types)
            for name, method, *types in calls
        }

    async def _version(self, stream):
        await stream.recv_message()
        if not self.answers():
            raise GRPCError(Status.UNIMPLEMENTED, "unknown service runtime.v1.RuntimeService")
        await stream.send_message(Nothing())

    async def _pod(self, stream):
        name = (await stream.recv_message()).sandbox_id.removeprefix("sandbox-")
        await stream.send_message(SandboxReply(Sandbox(annotations=self.annotations.get(name, {}))))

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._server.close()
        self._loop.run_until_complete(self._server.wait_closed())
        self._loop.close()


class CrioConfig(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if self.path == "/config" else 404)
        self.end_headers()
        self.wfile.write(self.server.dump.encode())


class Node:
    def __init__(self, folder, monkeypatch):
        self.folder, self.calls, self.running, self.breaks = folder, [], {}, lambda unit: False
        self.kill_mode, self.crio_server = "process", None
        self.properties = {"RestartKillSignal": "1", "UnitFileState": "enabled"}
        places = [
            (installer, "UNITS", folder / "UNITS"),
            (installer, "UDEV", folder / "UDEV"),
            (containerd, "BUNDLES", folder / "bundles"),
            (containerd_files, "CONFIG", f"{folder}/etc/containerd/config.toml"),
            (crio, "CONFIG", f"{folder}/crio.conf"),
            (crio, "FOLDER", f"{folder}/crio.d"),
            (k3s, "DATA", folder / "rancher"),
            (installed_doors, "RECORD", folder / "etc/bayplan/doors"),
            (runtime_marks, "RECORD", f"{folder}/etc/bayplan/runtime-marks.json"),
            (templates, "EKS_PROGRAM", folder / "bin/nodeadm"),
            (hooks, "FOLDER", folder / "hooks.d"),
            (hooks, "SPARE", folder / "etc/spare-hooks.d"),
            (podman, "CONFIGS", ()),
            (podman, "SEARCH", (f"{folder}/bin",)),
            (podman, "DROP_IN", folder / "containers.conf.d/ours.conf"),
            (restarting, "START_SECONDS", 0),
            (systemctl, "run", self.systemctl),
            (systemctl, "is_running", lambda: True),
        ]
        for place in places:
            monkeypatch.setattr(*place)
        self.host, self.cri = Host(folder), Cri(folder / "cri.sock")
        self.host.run, self.host.state = folder / "bayplan-run", folder / "bayplan-state"
        self.host.configure()
        (folder / "conf.d/cri.toml").write_text(f'[paths]\ncri_socket = "{folder}/cri.sock"\n')
        script(folder / "bin/runc", 'echo "runc $*"')
        self.crun = script(folder / "bin/crun")

    def systemctl(self, *arguments):
        if "ActiveState" in arguments:
            return "\n\n".join("active" if unit in self.running else "inactive" for unit in arguments[4:])
        if "KillMode" in arguments:
            return self.kill_mode
        if arguments[0] == "show" and arguments[3] in self.properties:
            return self.properties[arguments[3]]
        if "ExecStart" in arguments:
            command = self.running[arguments[-1]]
            return f"path={command.split()[0]} ; argv[]={command} ;"
        self.calls.append(" ".join(arguments))
        if arguments[0] == "restart" and self.breaks(arguments[1]):
            raise SetupError("it failed")
        return ""

    def containerd_program(self, path, defaults):
        return script(path, f"DEFAULTS = {defaults!r}{CONTAINERD}", f"{sys.executable} -IS")

    def containerd(self, defaults=OLD, text=None):
        script(self.folder / "bin/ctr", """echo '{"process": {"rlimits": []}}'""")
        path = self.folder / "containerd.toml"
        usual = (
            f'version = 2\n[{RUNTIMES}.runc]\nruntime_type = "{SHIM}"\n'
            f'[{RUNTIMES}.runc.options]\nRoot = "/r"\n'
            f'[{RUNTIMES}.crun]\nruntime_type = "{SHIM}"\nbase_runtime_spec = "{self.folder}/own.json"\n'
            f'[{RUNTIMES}.crun.options]\nBinaryName = "{self.crun}" # mine\n'
        )
        path.write_bytes((text or usual).encode())
        (self.folder / "own.json").write_text('{"own": 1}')
        program = self.containerd_program(self.folder / "bin/containerd", defaults)
        self.running["containerd.service"] = f"{program} -c {path}"
        return path

    def crio(self, dump=""):
        """As before 1.28, the program has no `status`."""
        program, socket = script(self.folder / "bin/crio", "exit 1"), self.host.root / "crio.sock"
        if not self.crio_server:
            self.crio_server = socketserver.UnixStreamServer(str(socket), CrioConfig)
            threading.Thread(target=self.crio_server.serve_forever, args=(0.01,), daemon=True).start()
        self.crio_server.dump = f"[crio.runtime.runtimes.crun]\n{dump}"
        options = f"--config={self.folder}/crio.conf -d {self.folder}/crio.d --listen {socket}"
        self.running["crio.service"] = f"{program} {options}"

    def close(self):
        self.cri.close()
        if self.crio_server:
            self.crio_server.shutdown()
            self.crio_server.server_close()

    def install(self, *names, **options):
        """Returns what it prints."""
        self.calls.clear()
        installer.install(
            str(self.host.config), installed_doors.choose(names), (printed := []).append, **options
        )
        return "\n".join(printed)

    def uninstall(self, **options):
        self.calls.clear()
        uninstaller.uninstall(str(self.host.config), (printed := []).append, **options)
        return "\n".join(printed)

    def snapshot(self):
        """Every file and folder, except those of the fake kernel."""
        tops = [path for path in self.folder.iterdir() if path != self.host.root]
        found = [path for top in tops for path in (top, *top.rglob("*"))]
        return {path: (os.lstat(path).st_mode, path.is_file() and path.read_bytes()) for path in found}
