"""Reads the state of the kernel, the units and the agent, for `bayplan doctor`."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import anyio

from agent import files
from agent.api import client
from agent.cgroups import partitions
from agent.cgroups.tree import CPUS, Tree
from agent.doctor.boot_advice import Boot
from agent.doors import installed_doors
from agent.errors import SetupError
from agent.gen.rpc.bayplan import v1
from agent.hooks import bypass, relay_control
from agent.hooks.protocol import CONTROL_SOCKET
from agent.host import kernel
from agent.install import systemctl
from agent.install.units import AGENT, RELAY
from agent.policy.config import Paths
from agent.topology import sysfs

SOCKETS = ("bayplan.socket", "bayplan-control.socket")
PLUGINS = "opt/nri/plugins"
_SECONDS = 30


class Unit(NamedTuple):
    loaded: bool
    state: str  # systemd's ActiveState
    enabled: bool


class NodeFacts(NamedTuple):
    real: bool = True  # false for a host root that only describes a machine
    release: str = ""
    cgroups: int = 2
    cpusets: bool = True
    partitions: bool | None = None  # None where no cgroup shows it
    doors: frozenset[str] = frozenset()  # empty before the installation
    units: Mapping[str, Unit] = {}  # empty without systemd
    nri_listens: bool = False
    connected: bool = False
    plugin_files: tuple[str, ...] = ()
    agent_problems: tuple[v1.Problem, ...] | None = None  # None if it has not answered
    agent_failure: str = ""
    observing: bool = False
    bypassed: bool = False
    boot: Boot | None = None  # None where the kernel's command line cannot be read

    def lists(self, reason: str) -> bool:
        """Whether the agent has such a problem, so that `doctor` need not say it again."""
        return any(problem.reason == reason for problem in self.agent_problems or ())


def gather(main: str, paths: Paths) -> NodeFacts:
    root, tree = paths.host_root, Tree(paths.host_root)
    problems, failure = _ask_agent(main, paths)
    with_cpusets = [each for each in tree.children("") if os.path.exists(tree.file(each, CPUS))]
    folder = os.path.join(root, PLUGINS)
    controllers = (files.read(tree.file("", "cgroup.controllers")) or "").split()
    return NodeFacts(
        real=root == "/",
        release=files.read(os.path.join(root, "proc/sys/kernel/osrelease")) or "",
        cgroups=tree.version,
        cpusets=tree.version == 1 or "cpuset" in controllers,
        partitions=partitions.available(tree, with_cpusets[0]) if with_cpusets else None,
        doors=frozenset((files.read(root.rstrip("/") + str(installed_doors.RECORD)) or "").split()),
        units=_units() if root == "/" and systemctl.is_running() else {},
        nri_listens=_listens(root, paths.nri_socket),
        connected=os.access(paths.run_dir, os.R_OK) and relay_control.is_connected(paths.run_dir),
        plugin_files=tuple(
            f"{folder}/{name}" for name in files.names(folder) if os.access(f"{folder}/{name}", os.X_OK)
        ),
        agent_problems=problems,
        agent_failure=failure,
        bypassed=bypass.is_on(paths.run_dir, paths.state_dir),
        boot=_boot(root),
    )


def _boot(root: str) -> Boot | None:
    if (command_line := files.read(os.path.join(root, "proc/cmdline"))) is None:
        return None
    return Boot(
        command_line,
        last_cpu=kernel.possible_cpus(root).bit_length() - 1,
        can_stop_tick=os.path.exists(os.path.join(root, sysfs.CPU, "nohz_full")),
    )


def _ask_agent(main: str, paths: Paths) -> tuple[tuple[v1.Problem, ...] | None, str]:
    async def ask(stub: v1.ControlStub) -> v1.Status:
        with anyio.fail_after(_SECONDS):
            return await stub.get_status(v1.GetStatusRequest())

    if not os.path.exists(os.path.join(paths.run_dir, CONTROL_SOCKET)):
        return None, ""
    try:
        return tuple(client.call(main, ask).problem_list), ""
    except SetupError as error:
        return None, str(error)


def _units() -> dict[str, Unit]:
    names = (*SOCKETS, AGENT, RELAY)
    blocks = systemctl.run("show", "--property=LoadState,ActiveState,UnitFileState", *names).split("\n\n")
    shown = (dict(line.partition("=")[::2] for line in block.splitlines()) for block in blocks)
    return {
        name: Unit(it["LoadState"] != "not-found", it["ActiveState"], it.get("UnitFileState") == "enabled")
        for name, it in zip(names, shown, strict=True)
    }


def _listens(root: str, path: str) -> bool:
    """Does not connect, since the runtime would wait for a registration. The file alone may be stale."""
    if (table := files.read(os.path.join(root, "proc/net/unix"))) is None:
        return os.path.exists(path)
    bound = {
        line.split(maxsplit=7)[7] for line in table.splitlines() if line.endswith(os.path.basename(path))
    }
    return os.path.exists(path) and os.path.realpath(path) in map(os.path.realpath, bound)
