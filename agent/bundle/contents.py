"""What goes into a bundle. Only the files named here are copied, so no container's spec gets in."""

import glob
import json
import os
import platform
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import NamedTuple

from agent import config_files
from agent.bundle import checkpoints
from agent.bundle.secrets import redacted, without_urls
from agent.host import kubelet_watch
from agent.policy.config import Paths
from agent.state.database import Damaged
from agent.topology import cpulist
from agent.topology.sysfs import CPU, NODE

_CHECKPOINTS = ("checkpoint.db", "checkpoint.db.damaged", "*/checkpoint.db", "*/checkpoint.db.damaged")
_STATE = ("undo.jsonl", "fallback.json", "counters.json", "bypass*")
_MACHINE = (
    *(f"{CPU}/{name}" for name in ("online", "present", "isolated", "nohz_full")),
    *(f"{CPU}/cpu[0-9]*/{name}" for name in ("topology/*_list", "cpu_capacity")),
    *(f"{CPU}/cpu[0-9]*/cache/index*/{name}" for name in ("level", "shared_cpu_list")),
    *(f"{NODE}/node[0-9]*/{name}" for name in ("cpulist", "distance", "meminfo")),
    f"{NODE}/node[0-9]*/hugepages/*/nr_hugepages",
    f"{NODE}/node[0-9]*/access0/initiators/read_bandwidth",
    f"{NODE}/node[0-9]*/hugepages/*/free_hugepages",
    f"{NODE}/has_memory",
    "proc/driver/nvidia/gpus/*/numa_status",
    "sys/devices/cpu_atom/cpus",
    "sys/kernel/mm/hugepages/*/nr_hugepages",
    "proc/sys/fs/nr_open",
)
_UNITS = (
    *("bayplan.service", "bayplan.socket", "bayplan-control.socket", "bayplan-relay.service"),
    *("bayplan-reconcile.service", "bayplan-reconcile.timer", "bayplan-poll.service", "bayplan-poll.timer"),
    *("bayplan-publish.service", "bayplan-publish.path", "bayplan-publish.timer"),
    *("bayplan-pod-resources.service", "bayplan-pod-resources.socket"),
    *("bayplan-plugin-counted.service", "bayplan-plugin-counted.socket"),
    *("bayplan-runtime-edits.service", "bayplan-extension.service", "bayplan-rollout.service"),
)
# Not all properties, since a unit's environment may hold a proxy's password.
_PROPERTIES = (
    "Id,LoadState,ActiveState,SubState,UnitFileState,Result,NRestarts,ExecMainStatus,"
    "StateChangeTimestamp,NeedDaemonReload,FragmentPath,DropInPaths"
)
SYSTEM = {
    "journal.txt": [
        *("journalctl", "--no-pager", "--output=short-iso-precise", "--lines=20000"),
        *(f"--unit={unit}" for unit in _UNITS),
    ],
    "units.txt": ["systemctl", "--no-pager", "show", f"--property={_PROPERTIES}", *_UNITS],
}
_MOST_BYTES = 32 << 20
_TIMEOUT = 45


class Member(NamedTuple):
    name: str
    data: bytes = b""
    link: str = ""
    failure: str = ""  # why it is missing or incomplete


def collect(config: str) -> Iterator[Member]:
    """Files are copied first. The commands start the agent, which may repair what is to be reported."""
    paths = config_files.find_paths(config)
    yield Member("version.txt", _version().encode())
    yield from _configuration(config, paths)
    for name, folder in ("state", paths.state_dir), ("run", paths.run_dir):
        if not os.access(folder, os.R_OK | os.X_OK):
            why = "needs root" if os.path.exists(folder) else "is not there"
            yield Member(name, failure=f"{folder} {why}")
        yield from _copies(name, folder, _CHECKPOINTS, _checkpoint)
        yield from _copies(name, folder, _STATE)
    history = _copies("state", paths.state_dir, ["history.jsonl*"])
    for member in (
        *history,
        *_copies("run", paths.run_dir, ["problems.json", "*/problems.json", "relay.failure"]),
    ):
        yield member._replace(data=without_urls(member.data))
    yield from _machine(paths)
    own = [sys.executable, "-P", "-m", "agent"]
    commands = {f"{name}.json": [*own, name, "--json", "--config", config] for name in ("status", "doctor")}
    yield from outputs({**commands, **SYSTEM} if paths.host_root == "/" else commands)


def outputs(commands: Mapping[str, Sequence[str]]) -> list[Member]:
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(_output, commands, commands.values()))


def _output(name: str, command: Sequence[str]) -> Member:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        return Member(name, failure=f"no answer in {_TIMEOUT} seconds")
    except OSError as error:
        return Member(name, failure=f"{command[0]}: {error.strerror}")
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    failure = ""
    if done.returncode not in (0, 3):  # with 3, a command has worked and found a problem
        failure = last_line or f"exit status {done.returncode}"
    return Member(name, without_urls(done.stdout[-_MOST_BYTES:]), failure=redacted(failure.encode()).decode())


def _version() -> str:
    try:
        version = metadata.version("bayplan")
    except metadata.PackageNotFoundError:
        version = "unknown"
    system = os.uname()
    return f"bayplan {version}\nPython {platform.python_version()}\nLinux {system.release} {system.machine}\n"


def _configuration(config: str, paths: Paths) -> Iterator[Member]:
    found = [_copy("config/config.toml", config)] if os.path.lexists(config) else []
    found += _copies("config/conf.d", config_files.drop_ins(config), ["*.[tT][oO][mM][lL]"])
    yield from (member._replace(data=redacted(member.data)) for member in found)
    # It is what is in force while the files above are wrong.
    for member in _copies("state", paths.state_dir, ["last-good-config.json"]):
        try:
            saved = json.loads(member.data)
            texts = {name: redacted(text.encode()).decode() for name, text in saved["texts"].items()}
            yield member._replace(data=json.dumps({"main": saved["main"], "texts": texts}).encode())
        except (ValueError, LookupError, TypeError, AttributeError):
            yield Member(member.name, failure=member.failure or "it is damaged")


def _machine(paths: Paths) -> Iterator[Member]:
    root = os.path.realpath(paths.host_root)
    yield from _copies("machine", root, _MACHINE)
    # These links tell what kind of memory a node has.
    for link in sorted(glob.glob(f"{NODE}/node[0-9]*/cpu[0-9]*", root_dir=root)):
        yield Member(f"machine/{link}", link=f"../../cpu/{os.path.basename(link)}")
    for link in sorted(glob.glob("sys/bus/dax/devices/*", root_dir=root)):
        target = os.path.relpath(os.path.realpath(os.path.join(root, link)), root)
        if not target.startswith(".."):
            yield from _copies("machine", root, [f"{glob.escape(target)}/target_node"])
            if target != link:
                yield Member(f"machine/{link}", link=os.path.relpath(target, os.path.dirname(link)))
    found = kubelet_watch.find(paths)
    if found.reserved_millicpus:
        text = f'reservedSystemCPUs: "{cpulist.render(found.reserved)}"\n'
        text += f"systemReserved: {{cpu: {found.reserved_millicpus}m}}\n"
        yield Member("machine/var/lib/kubelet/config.yaml", text.encode())


def _copy(name: str, path: str) -> Member:
    if not os.path.isfile(path):
        return Member(name, failure=f"{path} is not a regular file")
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES)
            return Member(name, data, failure="it is cut short" if file.read(1) else "")
    except OSError as error:
        return Member(name, failure=f"{path}: {error.strerror}")


def _checkpoint(name: str, path: str) -> Member:
    if not os.path.isfile(path):
        return Member(name, failure=f"{path} is not a regular file")
    try:
        return Member(name, checkpoints.redacted(path))
    except Damaged:  # whose message may quote a row
        return Member(name, failure=f"it is damaged, so it cannot be redacted; keep {path} for questions")
    except (OSError, sqlite3.Error) as error:
        return Member(name, failure=f"cannot make a redacted copy of {path}: {error}")


def _copies(
    prefix: str, folder: str, patterns: Sequence[str], copy: Callable[[str, str], Member] = _copy
) -> Iterator[Member]:
    for pattern in patterns:
        for name in sorted(glob.glob(pattern, root_dir=folder)):
            yield copy(f"{prefix}/{name}", os.path.join(folder, name))
