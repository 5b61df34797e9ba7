"""Tells a container what it got: variables at creation, and a file that stays current."""

import json
import logging
import os
import time
from typing import NamedTuple

from agent import files
from agent.adjustment import BindMount, Notice
from agent.placement import lifecycle, own_cpus
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy.tuning import HOUSEKEEPING
from agent.topology import cpulist
from agent.topology.cpulist import render
from agent.workload import PLACEMENT_MOUNT

_MOUNT_OPTIONS = ("bind", "ro", "nosuid", "nodev", "noexec")
FILE = "placement.json"

log = logging.getLogger(__name__)


class PlacementInfo(NamedTuple):
    pool: str
    exclusive_cpus: str
    shared_cpus: str
    memory_nodes: str
    devices: list[str]
    exec_cpus: str | None = None  # only for a container that asks


def _entries(info: PlacementInfo) -> list[tuple[str, str | list[str]]]:
    return [(key, value) for key, value in info._asdict().items() if value is not None]


def compose(plan: Plan, ledger: Ledger, grant: Grant) -> PlacementInfo:
    cpus, exclusive = plan.cpuset(grant), grant.exclusive_cpus
    own, shared = cpus & exclusive, cpus & ~exclusive
    if grant.before_resize:  # the cpuset does not allow the new CPUs yet
        own &= cpulist.of(grant.before_resize.placement.cpu_order) | grant.before_resize.placement.pod_cpus
    devices = [device.path for device in grant.devices]
    avoided = own_cpus.free_of_exec(plan.pools, ledger, grant)
    for_exec = render((cpus | grant.crio_shared_cpus) & ~avoided) if avoided else None
    return PlacementInfo(
        grant.request.pool, render(own), render(shared), render(grant.placement.mems), devices, for_exec
    )


def _for_tuning(pools: Pools, grant: Grant, info: PlacementInfo) -> dict[str, str]:
    """An application that was written for CRI-O's annotations looks for CRI-O's variables."""
    variables, origins = {}, grant.request.origins
    if grant.request.tuned.interrupts == HOUSEKEEPING and (cpus := own_cpus.housekeeping_core(pools, grant)):
        variables["BAYPLAN_HOUSEKEEPING_CPUS"] = render(cpus)
        if ".crio.io" in origins["interrupts"]:
            variables["OPENSHIFT_HOUSEKEEPING_CPUS"] = render(cpus)
    elif info.exec_cpus and not info.shared_cpus:
        variables["BAYPLAN_HOUSEKEEPING_CPUS"] = info.exec_cpus
    if ".crio.io" in origins.get("plus_shared", ""):
        variables["OPENSHIFT_ISOLATED_CPUS"] = info.exclusive_cpus
        variables["OPENSHIFT_SHARED_CPUS"] = info.shared_cpus
    return variables


def _name(grant: Grant) -> str:
    return grant.container_key.replace("/", "_")


def _make_folder(path: str) -> bool:
    """Whether it is new. Any other error comes again when the file is written."""
    try:
        os.mkdir(path, 0o700)
    except OSError:
        return False
    return True


class PlacementFiles:
    """A folder is mounted rather than the file, so that the file can be replaced in one step.

    It belongs to the container's key, and stays while that has a claim: a container that was presumed gone
    may yet start, and needs the source of its mount.
    """

    def __init__(self, run_dir: str) -> None:
        self._root = os.path.join(run_dir, "containers")
        self._written: dict[str, PlacementInfo | None] = dict.fromkeys(files.names(self._root))
        self._awaited: dict[str, float] = {}  # until when a container that leaves no claim may yet start

    def open(self, plan: Plan, ledger: Ledger, grant: Grant) -> Notice:
        if not (grant.placement.holds_any or grant.placement.pod_cpus or grant.request.subscribed):
            return Notice()
        info, name = compose(plan, ledger, grant), _name(grant)
        variables = {
            f"BAYPLAN_{key.upper()}": value if isinstance(value, str) else ",".join(value)
            for key, value in _entries(info)
        }
        variables |= _for_tuning(plan.pools, grant, info)
        self._written[name] = None
        if not grant.placement.holds_any:
            self._awaited[name] = time.monotonic() + lifecycle.PROVISIONAL_SECONDS
        if not self._write(name, info):
            return Notice(variables)
        variables["BAYPLAN_FILE"] = f"{PLACEMENT_MOUNT}/{FILE}"
        return Notice(variables, BindMount(f"{self._root}/{name}", PLACEMENT_MOUNT, _MOUNT_OPTIONS))

    def refresh(self, plan: Plan, ledger: Ledger) -> None:
        if not self._written or not ledger.node_state.synchronized:
            return
        for name in list(self._written):
            container_key = "/".join(name.rsplit("_", 1))  # a container's name has no underscore
            if grant := ledger.grants.by_container_key.get(container_key):
                self._write(name, compose(plan, ledger, grant))
                if grant.phase == STARTED:
                    self.note_start(grant)
            elif container_key not in ledger.claims.rows and self._awaited.get(name, 0) < time.monotonic():
                self._remove(name)

    def note_start(self, grant: Grant) -> None:
        self._awaited.pop(_name(grant), None)

    def write(self, grant: Grant, info: PlacementInfo) -> bool:
        """Whether the container's file, if it has one, is up to date or can be made so."""
        return _name(grant) not in self._written or self._write(_name(grant), info)

    def _write(self, name: str, info: PlacementInfo) -> bool:
        if self._written[name] == info:
            return True
        # With `indent`, json would use its slow encoder.
        lines = ",\n".join(f'  "{key}": {json.dumps(value)}' for key, value in _entries(info))
        folder, text = f"{self._root}/{name}", f"{{\n{lines}\n}}"
        try:
            # An application that watches the file should hear of changes only.
            if _make_folder(folder) or files.read(f"{folder}/{FILE}") != text:
                files.replace(f"{folder}/{FILE}", text + "\n", 0o644)
                os.chmod(folder, 0o755)
        except (OSError, ValueError) as error:
            log.error("cannot tell a container what it has: %s; make room in %s", error, self._root)
            return False
        self._written[name] = info
        return True

    def _remove(self, name: str) -> None:
        folder = f"{self._root}/{name}"
        del self._written[name]
        self._awaited.pop(name, None)
        try:
            for file in files.names(folder):
                os.unlink(f"{folder}/{file}")
            os.rmdir(folder)
        except (OSError, ValueError) as error:
            log.warning("cannot remove %s: %s", folder, error)
