"""Times the OCI door's programs against a warm agent, on a made-up machine without cgroups.

The runtime is /bin/true, so what a call takes beyond it is bayplan's. Run it from the repository's root:
python -m bench.oci
"""

import argparse
import contextlib
import fcntl
import json
import os
import signal
import socket
import statistics
import sys
import tempfile
import time
import venv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from agent import config_files, files
from agent.api import client
from agent.gen.rpc.bayplan import v1
from agent.hooks import protocol
from agent.hooks.oci import exec_affinity
from agent.install import edits, programs
from agent.topology import cpulist
from tests.fakes.host import Host

RUNTIME = "/bin/true"
BARE, ISOLATED, ALONE = "`python -c pass`", "`python -I -S -c pass`", "the runtime alone"
WARM_UP = 10
PAUSE = 0.005  # lets the agent finish with one call before the next is timed


def resources(cpus: int) -> dict[str, Any]:
    return {
        "devices": [{"allow": False, "access": "rwm"}],
        "memory": {"limit": 1 << 30, "swap": 1 << 30},
        "cpu": {"shares": cpus * 1024, "quota": cpus * 100_000, "period": 100_000},
        "unified": {"memory.oom.group": "1", "memory.swap.max": "0"},
    }


def spec(identifier: str, *, sandbox: bool = False) -> dict[str, Any]:
    """As containerd writes it for a Guaranteed pod. All containers are restarts of one."""
    uid = "0b1a5e7c-3f0d-4c55-9a4e-5d1f2a6b7c8d"
    annotations = {
        "container-type": "sandbox" if sandbox else "container",
        "container-name": "app",
        "image-name": "registry.example/shop/db:1.0",
        "sandbox-id": "f" * 64,
        "sandbox-name": "db-0",
        "sandbox-namespace": "bench",
        "sandbox-uid": uid,
        **({"sandbox-cpu-shares": "4096", "sandbox-memory": str(1 << 30)} if sandbox else {}),
    }
    capabilities = [f"CAP_{name}" for name in ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")]
    volumes, options = f"/var/lib/kubelet/pods/{uid}/volumes", ["rbind", "rprivate", "ro"]
    return {
        "ociVersion": "1.1.0",
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["/bin/db", "--serve"],
            "env": [f"SERVICE_{n}_PORT_443_TCP=tcp://10.96.0.{n}:443" for n in range(40)],
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
        },
        "root": {"path": "rootfs"},
        "mounts": [
            {"destination": f"/data/{n}", "type": "bind", "source": f"{volumes}/{n}", "options": options}
            for n in range(15)
        ],
        "annotations": {f"io.kubernetes.cri.{key}": value for key, value in annotations.items()},
        "linux": {
            "resources": resources(2),
            "cgroupsPath": f"kubepods-pod{uid.replace('-', '_')}.slice:cri-containerd:{identifier}",
            "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts", "mount", "network", "cgroup")],
            "maskedPaths": ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
            "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
        },
    }


@contextlib.contextmanager
def agent(host: Host) -> Iterator[None]:
    """Starts it as systemd does. There is no relay, as on a node with only this door."""
    host.run.mkdir()
    with contextlib.ExitStack() as stack:
        log = (os.POSIX_SPAWN_OPEN, 2, str(host.folder / "agent.log"), os.O_WRONLY | os.O_CREAT, 0o600)
        actions: list[tuple[Any, ...]] = [log]
        for number, name in enumerate((protocol.SOCKET, protocol.CONTROL_SOCKET), 3):
            with socket.create_server(str(host.run / name), family=socket.AF_UNIX) as listener:
                spare = fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 10)  # clear of where they are going
            stack.callback(os.close, spare)
            actions.append((os.POSIX_SPAWN_DUP2, spare, number))
        daemon = [sys.executable, "-m", "agent.daemon", "--config", str(host.config)]
        command = ["/bin/sh", "-c", 'LISTEN_PID=$$ LISTEN_FDNAMES=events:control exec "$@"', "sh", *daemon]
        pid = os.posix_spawn(command[0], command, os.environ, file_actions=actions)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGTERM)
        os.waitpid(pid, 0)


class Bench:
    def __init__(self, host: Host) -> None:
        self.times: dict[str, list[float]] = defaultdict(list)
        self._host = host
        # A .pth file, such as an editable install's, would flatter the comparison.
        venv.create(host.folder / "venv", symlinks=True)
        self._python = str(host.folder / "venv/bin/python")
        with mock.patch.object(programs, "FOLDER", host.folder / "bin"):
            made = programs.Programs(config_files.find_paths(str(host.config)), self._python)
            self._hook, self._wrapper = made.hook, str(made.wrap(RUNTIME))
        edits.apply(made.edits())
        self._bundle("f" * 64, sandbox=True)

    def round(self, serial: int) -> None:
        self._time(BARE, self._python, "-c", "pass")
        self._time(ISOLATED, self._python, "-I", "-S", "-c", "pass")
        name = f"a{serial:063x}"
        bundle = self._bundle(name)
        options = ("--root", f"{self._host.folder}/runc", "--log", f"{bundle}/log.json")
        options += ("--log-format", "json", "--systemd-cgroup")
        self._time(ALONE, RUNTIME, *options, "start", name)
        self._time("passed through", self._wrapper, *options, "start", name)

        self._time("create", self._wrapper, *options, "create", "--bundle", str(bundle), name)
        edited = json.loads((bundle / "config.json").read_bytes())["linux"]["resources"]["cpu"]
        if edited.get("cpus") != self._expect(name, 2):
            sys.exit(f"create left {edited} in the spec, which is not what the agent granted")
        self._time_exec(name, bundle, options)
        self._time("update", self._wrapper, *options, "update", "--resources", "-", name, given=resources(4))
        self._expect(name, 4)
        self._time("delete", self._wrapper, *options, "delete", name)
        self._expect(name, 0)

        name = f"b{serial:063x}"
        bundle = self._bundle(name)
        state = {"ociVersion": "1.1.0", "id": name, "bundle": str(bundle)}
        self._time("createRuntime hook", self._hook, "createRuntime", given={**state, "pid": os.getpid()})
        self._expect(name, 2)
        self._time("poststop hook", self._hook, "poststop", given=state)
        self._expect(name, 0)

    def _time_exec(self, name: str, bundle: Path, options: tuple[str, ...]) -> None:
        """The made-up machine has no cgroups, so the file for exec-cpus is written here."""
        (bundle / "process.json").write_text(json.dumps(spec(name, sandbox=False)["process"]))
        (bundle / "cpuset").write_text(cpulist.render(cpulist.of(os.sched_getaffinity(0))))
        command = (self._wrapper, *options, "exec", "--process", f"{bundle}/process.json", "--detach", name)
        self._time("exec", *command)
        path = exec_affinity.cpus_file(str(self._host.run), name)
        files.replace(path, f"{cpulist.HIGHEST}\n\n{bundle}/cpuset")
        self._time("exec with exec-cpus", *command)
        os.unlink(path)

    def _bundle(self, name: str, *, sandbox: bool = False) -> Path:
        folder = self._host.folder / "bundles" / name
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(spec(name, sandbox=sandbox)))
        return folder

    def _time(self, title: str, *command: str, given: object = None) -> None:
        stdin = self._host.folder / "stdin"
        stdin.write_text(json.dumps(given))
        actions = [(os.POSIX_SPAWN_OPEN, 0, str(stdin), os.O_RDONLY, 0)]
        time.sleep(PAUSE)
        started = time.perf_counter()
        _, status = os.waitpid(os.posix_spawn(command[0], command, {}, file_actions=actions), 0)
        self.times[title].append((time.perf_counter() - started) * 1000)
        if status:
            sys.exit(f"{title} failed. The agent said:\n{(self._host.folder / 'agent.log').read_text()}")

    def _expect(self, name: str, count: int) -> str:
        """The CPUs that are pinned to the container. A call that fell back would be timed for nothing."""
        status = client.call(str(self._host.config), lambda stub: stub.get_status(v1.GetStatusRequest()))
        cpus = next((it.cpus for it in status.containers if it.id == name and it.pool == "exclusive"), "")
        if cpulist.parse(cpus).bit_count() != count:
            sys.exit(f"the container should have {count} CPUs to itself, but has {cpus or 'none'}")
        return cpus


def report(times: dict[str, list[float]]) -> None:
    bare, isolated, alone = (statistics.median(times[title]) for title in (BARE, ISOLATED, ALONE))
    print("| Median / 99th percentile | Took, ms | Added, ms | In bare starts | In `-I -S` starts |")
    print("|---|" + "--:|" * 4)
    for title, run in times.items():
        took = statistics.median(run), statistics.quantiles(run, n=100, method="inclusive")[98]
        # A hook comes on top of the runtime's own work, so all of its time is added.
        added = [each - (0 if title.endswith("hook") else alone) for each in took]
        rows = [took, *([each / unit for each in added] for unit in (1, bare, isolated))]
        cells = [f"{median:.2f} / {p99:.2f}" for median, p99 in rows]
        if title in (BARE, ISOLATED, ALONE):  # a baseline adds nothing
            cells[1:] = ["", "", ""]
        print(f"| {title} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=300, help="each makes every call once")
    rounds = max(parser.parse_args().rounds, 2)
    with tempfile.TemporaryDirectory() as folder:
        host = Host(folder)
        bench = Bench(host)
        with agent(host):
            # Interleaved, since a virtual machine's speed varies for seconds at a time.
            for serial in range(WARM_UP + rounds):
                bench.round(serial)
    report({title: run[WARM_UP:] for title, run in bench.times.items()})


if __name__ == "__main__":
    main()
