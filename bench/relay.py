"""What the relay alone costs: `python -m bench.relay`. Its agent answers at once, and does nothing.

It runs as under systemd, and so keeps a replay log. Under `bayplan serve`, in `bench.nri`, it keeps none.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from tests.fakes.runtime import FakeRuntime

EVENTS, CONTAINERS, STARTS = 3000, 2500, 10
LIFE = range(protocol.RUN_POD, protocol.REMOVE + 1)


def _container(number: int) -> bytes:
    """Of about 7 KiB. The relay never looks inside."""
    return nri.Container(id=f"{number:064x}", name="x" * 7050).SerializeToString()


def _answer_all(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as connection:
            reader = protocol.Reader()
            while data := connection.recv(1 << 20):
                for _ in reader.feed(data):
                    connection.send(protocol.frame(protocol.OK))


def _discard(notify_socket: socket.socket) -> None:
    while True:
        notify_socket.recv(256)


def _cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid(3)


def _mebibytes(pid: int, key: str) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith(key))


def _measure(runtime: FakeRuntime, pid: int) -> None:
    pod, container = nri.Pod(id="p" * 64, name="web").SerializeToString(), _container(0)
    for name, kinds in ("CreateContainer", [protocol.CREATE]), ("event of any kind", LIFE):
        before = _cpu_seconds(pid)
        for number in range(EVENTS):
            runtime.send(kinds[number % len(kinds)], pod, container)
        print(f"CPU time for each {name}: {(_cpu_seconds(pid) - before) / EVENTS * 1e6:.0f} µs")
    print(f"Resident after {2 * EVENTS} events: {_mebibytes(pid, 'VmRSS'):.1f} MiB")
    containers, before = [_container(number) for number in range(CONTAINERS)], _cpu_seconds(pid)
    runtime.restart()
    runtime.accept([pod], containers, split=5)
    runtime.send(protocol.CREATE, pod, container)
    size = sum(map(len, containers)) / 2**20
    print(f"CPU time for a Synchronize of {size:.0f} MiB: {(_cpu_seconds(pid) - before) * 1e3:.0f} ms")
    print(f"Resident after it: {_mebibytes(pid, 'VmRSS'):.1f} MiB; peak: {_mebibytes(pid, 'VmHWM'):.1f} MiB")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder, FakeRuntime(f"{folder}/nri.sock") as runtime:
        listener, notify_socket = (
            socket.socket(socket.AF_UNIX),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM),
        )
        listener.bind(f"{folder}/{protocol.SOCKET}")
        listener.listen()
        notify_socket.bind(f"{folder}/notify")
        threading.Thread(target=_answer_all, args=[listener], daemon=True).start()
        threading.Thread(target=_discard, args=[notify_socket], daemon=True).start()
        # As the unit starts it on a node whose paths are the usual ones.
        script = "from agent.cli.relay import launch; "
        script += f"launch.exec_relay({runtime.path!r}, {folder!r}, {folder!r}, None)"
        starts = []
        for left in reversed(range(STARTS)):
            environment = os.environ | {"NOTIFY_SOCKET": f"{folder}/notify"}
            command = [sys.executable, "-c", script]
            with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as relay:
                try:
                    runtime.accept()
                    starts.append(_cpu_seconds(relay.pid))
                    if not left:
                        print(f"CPU time to start: {statistics.median(starts) * 1e3:.0f} ms")
                        _measure(runtime, relay.pid)
                finally:
                    relay.terminate()


if __name__ == "__main__":
    main()
