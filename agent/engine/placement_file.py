"""Tells a container what it got: variables at creation, and a file that stays current."""

import json
import logging
import os
import time
from typing import NamedTuple

from agent import files
from agent.adjustment import BindMount, Notice
from agent.host import selinux
from agent.placement import lifecycle, own_cpus
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy.config import Config
from agent.policy.settings import SHARED
from agent.policy.tuning import HOUSEKEEPING
from agent.state.transaction import Changes
from agent.topology import cpulist
from agent.topology.cpulist import render
from agent.workload import PLACEMENT_MOUNT

_MOUNT_OPTIONS = ("bind", "ro", "nosuid", "nodev", "noexec")
FILE = "placement.json"
_OF_POOL = "pool="  # how the name of a named pool's folder begins

log = logging.getLogger(__name__)


class PlacementInfo(NamedTuple):
    pool: str
    exclusive_cpus: str
    shared_cpus: str
    memory_nodes: str
    devices: list[str]
    # Only for a container that has the setting:
    exec_cpus: str | None = None
    cpu_pool: str | None = None
    locality: str | None = None


def is_told(grant: Grant, config: Config) -> bool:
    """Where `locality` is a node's default, each pin would have a file to write for each container."""
    request = grant.request
    profile = config.profiles.get(request.profile)
    is_default = profile and profile.match and request.origins.get("locality", "").startswith("profile ")
    shares_a_part = request.named_pool or (request.is_local and not is_default)
    return config.agent.tell_containers and bool(_has_own(grant) or shares_a_part)


def _has_own(grant: Grant) -> bool:
    return bool(grant.placement.holds_any or grant.placement.pod_cpus or grant.request.subscribed)


def _entries(info: PlacementInfo) -> list[tuple[str, str | list[str]]]:
    return [(key, value) for key, value in zip(info._fields, info, strict=True) if value is not None]


def compose(plan: Plan, ledger: Ledger, grant: Grant) -> PlacementInfo:
    cpus, exclusive = plan.cpuset(grant), grant.exclusive_cpus
    own, shared = cpus & exclusive, cpus & ~exclusive
    if grant.before_resize:  # the cpuset does not allow the new CPUs yet
        own &= cpulist.of(grant.before_resize.placement.cpu_order) | grant.before_resize.placement.pod_cpus
    devices = [device.path for device in grant.devices]
    avoided = own_cpus.free_of_exec(plan.pools, ledger, grant)
    for_exec = render((cpus | grant.crio_shared_cpus) & ~avoided) if avoided else None
    request = grant.request
    return PlacementInfo(
        request.pool,
        render(own),
        render(shared),
        render(grant.placement.mems),
        devices,
        exec_cpus=for_exec,
        cpu_pool=request.named_pool or None,
        locality=request.locality_in_effect or None,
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


def _is_plain_member(grant: Grant) -> bool:
    """Whether its file would be like those of its pool's other members, for as long as it runs."""
    request = grant.request
    return bool(request.cpu_pool) and request.wants == SHARED and not (_has_own(grant) or grant.devices)


def _name(grant: Grant) -> str:
    if _is_plain_member(grant):
        return _OF_POOL + grant.request.cpu_pool
    return _folder_of(grant.container_key)


def _folder_of(container_key: str) -> str:
    return container_key.replace("/", "_")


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
    may yet start, and needs the source of its mount. The plain members of a named pool have one folder
    together, so that a pool grows at the same cost however many it has.
    """

    def __init__(self, run_dir: str) -> None:
        self._root = os.path.join(run_dir, "containers")
        self._written: dict[str, PlacementInfo | None] = dict.fromkeys(files.names(self._root))
        self._awaited: dict[str, float] = {}  # until when a container that leaves no claim may yet start
        self._needs_label = selinux.is_on()

    def open(self, plan: Plan, ledger: Ledger, grant: Grant) -> Notice:
        info, name = compose(plan, ledger, grant), _name(grant)
        variables = {
            f"BAYPLAN_{key.upper()}": value if isinstance(value, str) else ",".join(value)
            for key, value in _entries(info)
        }
        variables |= _for_tuning(plan.pools, grant, info)
        self._written[name] = self._written.get(name) if _is_plain_member(grant) else None
        if not (grant.placement.holds_any or grant.request.named_pool):
            self._awaited[name] = time.monotonic() + lifecycle.PROVISIONAL_SECONDS
        if not self._write(name, info):
            return Notice(variables)
        variables["BAYPLAN_FILE"] = f"{PLACEMENT_MOUNT}/{FILE}"
        return Notice(variables, BindMount(f"{self._root}/{name}", PLACEMENT_MOUNT, _MOUNT_OPTIONS))

    def refresh(self, plan: Plan, ledger: Ledger) -> None:
        for name in list(self._written) if ledger.node_state.synchronized else ():
            if name.startswith(_OF_POOL):
                self._refresh_pool(plan, ledger, name)
            else:  # a container's name has no underscore
                self._refresh_container(plan, ledger, "/".join(name.rsplit("_", 1)))

    def refresh_changed(self, plan: Plan, ledger: Ledger, changes: Changes) -> None:
        """For a commit that has left the plan as it was."""
        if not (self._written and ledger.node_state.synchronized):
            return
        keys = {grant.container_key for pair in changes.grants for grant in pair if grant}
        for key in keys.union(changes.claims):
            if _folder_of(key) in self._written:
                self._refresh_container(plan, ledger, key)

    def _refresh_container(self, plan: Plan, ledger: Ledger, container_key: str) -> None:
        name = _folder_of(container_key)
        if grant := ledger.grants.by_container_key.get(container_key):
            self._write(name, compose(plan, ledger, grant))
            if grant.phase == STARTED:
                self.note_start(grant)
        elif container_key not in ledger.claims.rows and self._awaited.get(name, 0) < time.monotonic():
            self._remove(name)

    def _refresh_pool(self, plan: Plan, ledger: Ledger, name: str) -> None:
        pool = name.removeprefix(_OF_POOL)
        members = ledger.grants.by_named_pool.get(pool, {})
        if member := next(filter(_is_plain_member, members.values()), None):
            self._write(name, compose(plan, ledger, member))
        elif not members and pool not in plan.pools.named:
            self._remove(name)

    def note_start(self, grant: Grant) -> None:
        self._awaited.pop(_name(grant), None)

    def write(self, grant: Grant, info: PlacementInfo) -> bool:
        """Whether the container's file, if it has one, is up to date or can be made so."""
        return _name(grant) not in self._written or self._write(_name(grant), info)

    def _write(self, name: str, info: PlacementInfo) -> bool:
        if self._written[name] == info:
            return True
        if self._needs_label:
            self._label()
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

    def _label(self) -> None:
        """Once in a boot. The folders and files that are made later inherit the label."""
        self._needs_label = False
        _make_folder(self._root)
        try:
            if not selinux.has_label(self._root, selinux.FOR_CONTAINERS):
                selinux.label(self._root, selinux.FOR_CONTAINERS)
        except OSError as error:
            log.error("confined containers cannot read their files: %s; install container-selinux", error)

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
