"""The benchmark's machine, with the kernel's files that bayplan does not read but other plugins do."""

from pathlib import Path

from tests.fakes import machines
from tests.fakes.machines import CPU, NODE, put

_SOCKETS, _CORES, _THREADS, _MEMORY = 2, 32, 2, 256 * machines.GIB


def write(folder: Path) -> Path:
    root = machines.write_sysfs(folder, _SOCKETS, _CORES, _THREADS, memory=_MEMORY)
    cpus = _SOCKETS * _CORES * _THREADS
    put(root, "proc/sys/kernel/random/boot_id", "bench")
    put(root, f"{CPU}/possible", f"0-{cpus - 1}")
    for cpu in range(cpus):
        socket, core = divmod(cpu // _THREADS, _CORES)
        first = cpu - cpu % _THREADS
        for file, value in {
            "topology/physical_package_id": socket,
            "topology/die_id": 0,
            "topology/cluster_id": cpu // _THREADS,
            "topology/core_id": core,
            "cache/index2/id": cpu // _THREADS,  # balloons finds no CPU that has no level 2 cache
            "cache/index2/level": 2,
            "cache/index2/type": "Unified",
            "cache/index2/size": "2048K",
            "cache/index2/shared_cpu_list": f"{first}-{first + _THREADS - 1}",
            "cache/index3/id": socket,
            "cache/index3/type": "Unified",
            "cache/index3/size": "61440K",
        }.items():
            put(root, f"{CPU}/cpu{cpu}/{file}", value)
        machines.link(root, f"{CPU}/cpu{cpu}/node{socket}", root / NODE / f"node{socket}")
    for file in "online", "has_memory", "has_normal_memory":
        put(root, f"{NODE}/{file}", f"0-{_SOCKETS - 1}")
    for node in range(_SOCKETS):
        lines = (f"Node {node} {key}: {_MEMORY >> 10} kB" for key in ("MemTotal", "MemFree"))
        put(root, f"{NODE}/node{node}/meminfo", "\n".join(lines))
    return root
