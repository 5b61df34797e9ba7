"""What runs on the node and what it was granted, read without waking the agent."""

import contextlib
import logging
import os
import shutil
import tempfile
from typing import NamedTuple

from agent import config_files, cri
from agent.cgroups.tree import CPUS, Tree
from agent.engine.dry_run import DryRun
from agent.errors import SetupError
from agent.host import kernel, kubelet, kubelet_watch, processes
from agent.host.kubelet import Kubelet
from agent.listing import from_cri
from agent.listing.from_cri import Listing
from agent.placement.ledger import Ledger
from agent.policy import config
from agent.policy.config import Config
from agent.state import checkpoint
from agent.topology.cpulist import Mask
from agent.workload import Runtime

_ATTEMPTS = 3


class Snapshot(NamedTuple):
    texts: dict[str, str]  # of the files on disk, or if those are wrong of the last good ones
    config: Config  # parsed from those
    config_error: str  # in the files on disk
    last_good: dict[str, str] | None  # the texts that the agent last put in force
    commands: list[list[str]]  # of the host's processes
    kubelet: Kubelet
    cri_socket: str
    listing: Listing
    unreachable: str  # why the listing is empty
    ledger: Ledger
    actual: dict[str, Mask]  # the CPUs that each container runs on; 0 if it is not restricted
    pool_error: str = ""  # a named pool that the kubelet's reservation or isolcpus= makes impossible
    agent_finds_socket: bool = True


def take(main: str, candidate: dict[str, str] | None = None) -> Snapshot:
    """The texts of a candidate stand in for all the files."""
    # What the agent's own code would log here is reported instead.
    logging.getLogger("agent").addHandler(logging.NullHandler())
    texts, loaded, config_error, last_good = config_files.in_force(main, candidate)
    paths = config_files.find_paths(main) if config_error and not last_good else loaded.paths

    commands = processes.commands(paths.host_root)
    found = kubelet_watch.find(paths)
    socket = cri.find_socket(paths)
    if not paths.cri_socket and (endpoint := found.settings.get(kubelet.ENDPOINT)) and endpoint.value:
        socket = paths.host_root.rstrip("/") + endpoint.value.removeprefix("unix://")
    try:
        listing, unreachable = from_cri.fetch(socket), ""
    except SetupError as error:
        listing, unreachable = Listing(), str(error)

    tree = Tree(paths.host_root)
    observed = tuple(tree.as_listed(each) for each in listing.containers)
    return Snapshot(
        texts=texts,
        config=config_files.complete(loaded, paths, lambda: found),
        config_error=config_error,
        last_good=last_good,
        commands=commands,
        kubelet=found,
        cri_socket=socket,
        listing=listing._replace(containers=observed),
        unreachable=unreachable,
        ledger=_ledger(paths),
        actual={each.id: tree.effective(each.cgroup, CPUS) or each.cpus for each in observed},
        pool_error=_pool_error(texts) if loaded.cpu_pools and not config_error else "",
        agent_finds_socket=agent_finds(socket, paths, listing.runtime),
    )


def agent_finds(socket: str, paths: config.Paths, runtime: Runtime) -> bool:
    """The agent goes by the runtime's name, and not by the kubelet's endpoint."""
    return os.path.realpath(socket) == os.path.realpath(cri.socket_path(paths, runtime))


def _pool_error(texts: dict[str, str]) -> str:
    try:
        config_files.check_on_node(texts)
    except SetupError as error:
        return str(error)
    return ""


def dry_run(snapshot: Snapshot) -> DryRun:
    containers = []
    for container in snapshot.listing.containers:
        size, grant = container.size, snapshot.ledger.grants.rows.get(container.id)
        if grant and grant.request.size.millicpus:  # CRI-O's spec does not follow a resize
            size = size._replace(millicpus=grant.request.size.millicpus)
        # Under NRI the agent knows the runtime's version. The OCI door has only the name from the spec.
        runtime = container.runtime if grant and grant.oci else None
        containers.append(container._replace(size=size, runtime=runtime))
    return DryRun(snapshot.config, snapshot.ledger, containers, snapshot.listing.runtime)


def _ledger(paths: config.Paths) -> Ledger:
    """Reads copies, since even a reader's lock could block the agent. The digest reveals a torn copy."""
    for _ in range(_ATTEMPTS):
        with tempfile.TemporaryDirectory(prefix="bayplan-") as scratch:
            copies = [os.path.join(scratch, name) for name in ("state", "run")]
            for source, copy in zip((paths.state_dir, paths.run_dir), copies, strict=True):
                os.mkdir(copy)
                for name in checkpoint.FILE, f"{checkpoint.FILE}-wal":
                    with contextlib.suppress(OSError):
                        shutil.copyfile(os.path.join(source, name), os.path.join(copy, name))
            with contextlib.closing(checkpoint.Checkpoint(*copies)) as copied:
                ledger = copied.load()
        if ledger.node_state.synchronized and ledger.node_state.boot == kernel.boot_id(paths.host_root):
            return ledger
    return Ledger()
