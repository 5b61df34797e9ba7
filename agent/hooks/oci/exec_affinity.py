"""Starts a probe or an `exec` on the CPUs that its container has for that. It imports only modules in C.

The agent leaves a file for each container that asks, so an `exec` needs no agent. Its lines are the CPUs to
avoid, the CPUs for the runtime itself, and the path of the container's effective cpuset.
"""

import posix

FOLDER = "exec"  # in the run directory. The wrapper's script names it too.
CRUN_CPUS = 192  # crun allocates too little for an affinity with a higher CPU, and can crash
_FIELD = b'"execCPUAffinity":'


def cpus_file(run_dir: str, container_id: str) -> str:
    return f"{run_dir}/{FOLDER}/{container_id}"


def runtime_link(run_dir: str, container_id: str) -> str:
    """Shows that the wrapper has created a container, and points to the runtime behind it."""
    return f"{run_dir}/runtime.{container_id}"


def prepare(run_dir: str, container_id: str, process: bytes, *, is_crun: bool) -> bytes:
    """Sets this process's affinity for the runtime to inherit. Returns the JSON of the process to start.

    An older runtime passes the affinity on. A newer one resets it, unless the JSON has one.
    Raises OSError or ValueError, and then nothing has changed.
    """
    with open(cpus_file(run_dir, container_id)) as file:
        avoided, of_host, cpuset_path = file.read().splitlines()
    # The kernel refuses an affinity outside the cpuset, and in a resize that differs from the grant.
    with open(cpuset_path) as file:
        allowed = _members(file.read())
    chosen = allowed - _members(avoided)
    if not chosen or _FIELD in process:  # CRI-O's exec_cpu_affinity has chosen, and has a cgroup for that
        return process
    # A process of the host cannot be bound to a partition's CPUs alone. The kernel remembers the whole
    # affinity, and leaves only the chosen CPUs of it when the process joins the container's cgroup.
    own = posix.sched_getaffinity(0) - _members(avoided)
    posix.sched_setaffinity(0, chosen | (own & _members(of_host) or own))
    # Another runtime may call crun in turn, so the low CPUs are preferred for all.
    final = {cpu for cpu in chosen if cpu < CRUN_CPUS} or (set() if is_crun else chosen)
    if not final:
        return process
    listed = b",".join(b"%d" % cpu for cpu in sorted(final))
    return process.replace(b"{", b'{%b{"final":"%b"},' % (_FIELD, listed), 1)


def _members(text: str) -> set[int]:
    ranges = (part.split("-") for part in text.strip().split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
