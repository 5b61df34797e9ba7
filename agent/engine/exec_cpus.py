"""The agent's part in `exec-cpus`: it tells the wrapper the CPUs, and checks that the wrapper can act."""

import contextlib
import functools
import os
import re

from agent import files
from agent.cgroups.tree import CPUS, Tree
from agent.environment import Environment
from agent.hooks.oci import exec_affinity
from agent.host import kernel, runtime_marks
from agent.placement import own_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy import tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_WRAPPER = "wrapper"
_NOT_WRAPPED = (
    "its pod is older than the wrapper, or its runtime handler lacks the wrapper; "
    "run `bayplan install` if the handler is new, and create the pod again"
)
_TAKES_AFFINITY = {"runc": (1, 3), "crun": (1, 19)}  # in the process's JSON
# Older releases pass on the affinity that they have inherited. crun's attempt to reset it has no effect.
_RUNC_RESETS_AFFINITY = (1, 2, 7)
_KERNEL_KEEPS_AFFINITY = (6, 2)  # when a process joins a cpuset


def asks(grant: Grant) -> bool:
    return grant.request.tuned.exec_cpus == tuning.HOUSEKEEPING


def write_file(run_dir: str, tree: Tree, pools: Pools, ledger: Ledger, grant: Grant) -> None:
    """Raises OSError."""
    masks = own_cpus.free_of_exec(pools, ledger, grant), own_cpus.for_host_work(pools, ledger)
    text = "\n".join([*map(cpulist.render, masks), tree.effective_file(grant.cgroup, CPUS)])
    if files.read(path := exec_affinity.cpus_file(run_dir, grant.id)) != text:
        files.replace(path, text)


def remove_files(run_dir: str, kept: set[str]) -> None:
    """Of all containers but those with the ids in `kept`. Raises OSError."""
    for name in set(files.names(f"{run_dir}/{exec_affinity.FOLDER}")) - kept:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(exec_affinity.cpus_file(run_dir, name))


def avoided(run_dir: str, container_id: str) -> Mask:
    """The CPUs that the wrapper has been told to keep this container's probes off."""
    with contextlib.suppress(ValueError):
        text = files.read(exec_affinity.cpus_file(run_dir, container_id)) or ""
        return cpulist.parse(text.partition("\n")[0])
    return 0


def obstacle_to_creation(environment: Environment, grant: Grant) -> str:
    """The cause and its remedy. The OCI door may be the wrapper, which shows once the container exists."""
    if grant.oci:
        return ""
    # containerd gives a container the runtime of its sandbox.
    binary = files.read(f"{environment.root.rstrip('/')}{files.CONTAINERD_BUNDLES}/{grant.sandbox}/runtime")
    is_unwrapped = binary is not None and runtime_marks.WRAPPER not in binary
    return _missing_wrapper(environment) or (_NOT_WRAPPED if is_unwrapped else "")


def obstacle(environment: Environment, grant: Grant, *, under_crio: bool) -> str:
    """The same for a container that the runtime has created. Empty too if it does not ask."""
    if not asks(grant):
        return ""
    link = exec_affinity.runtime_link(environment.paths.run_dir, grant.id)
    if not os.path.islink(link):
        return _missing_wrapper(environment) or _NOT_WRAPPED
    # containerd keeps a container's runtime, but CRI-O looks it up for each command.
    if under_crio and not grant.oci and (why := _missing_wrapper(environment)):
        return why
    path = os.readlink(link)
    try:
        text = _version_text(path, os.stat(path).st_ctime_ns)
    except OSError as error:
        return f"`{path} --version` has failed ({error}); see whether that runtime works"
    chosen = environment.tree.effective(grant.cgroup, CPUS) & ~avoided(environment.run_dir, grant.id)
    return runtime_obstacle(text, kernel.release(environment.root), chosen)


def runtime_obstacle(version_text: str, kernel_release: tuple[int, ...], chosen: Mask) -> str:
    """By what its `--version` prints, since no runtime lists this among its features."""
    found = re.search(r"^(runc|crun) version ([0-9]+(?:\.[0-9]+)*)", version_text, re.MULTILINE)
    if not found:
        return "its runtime is neither runc nor crun; use one of those"
    name, release = found[1], tuple(map(int, found[2].split(".")))
    takes_since = _TAKES_AFFINITY[name]
    remedy = f"use {name} {'.'.join(map(str, takes_since))} or later"
    if release >= takes_since:
        is_too_high = name == "crun" and cpulist.lowest(chosen) >= exec_affinity.CRUN_CPUS
        why = f"crun takes only CPUs below {exec_affinity.CRUN_CPUS} for a command; use runc"
        return why if is_too_high else ""
    if name == "runc" and release >= _RUNC_RESETS_AFFINITY:
        return f"{name} {found[2]} starts each command on all CPUs of the container; {remedy}"
    if kernel_release < _KERNEL_KEEPS_AFFINITY:
        return f"{name} {found[2]} cannot choose a command's CPUs on Linux before 6.2; {remedy}"
    return ""


def _missing_wrapper(environment: Environment) -> str:
    doors = environment.doors()
    if _WRAPPER in doors:
        return ""
    command = f"bayplan install --door {','.join([*doors, _WRAPPER])}"
    return f"only the wrapper sees a probe or an exec; run `{command}`, and create the pod again"


@functools.lru_cache(maxsize=8)
def _version_text(path: str, _changed: int) -> str:
    """The time of the file's last change is part of the cache's key. Raises OSError."""
    import subprocess

    try:
        # crun would make its folder for containers first, which the agent's sandbox does not allow.
        return subprocess.check_output([path, "--root", "/", "--version"], timeout=5, errors="replace")
    except subprocess.SubprocessError as error:
        raise OSError(str(error)) from None
