"""The NUMA nodes that hold a GPU's memory go with that GPU: its driver allocates within the cpuset.

They are added to a bound container's cpuset, and are neither charged nor part of a memory policy.
"""

from collections.abc import Iterable

from agent.placement.records import Grant
from agent.policy.devices import Device
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import NVIDIA_MAJOR, Gpu, Machine
from agent.workload import NVIDIA_VARIABLE, Container, DeviceNode

_NO_GPU = "", "void", "none"
_FIRST_CONTROL_MINOR = 254  # /dev/nvidia-modeset and /dev/nvidiactl belong to no one GPU


def of_container(machine: Machine, container: Container) -> Mask:
    """For the GPUs that it has without bayplan."""
    if not machine.possible_gpu_nodes:
        return 0
    if container.privileged:
        return machine.possible_gpu_nodes
    return _of_devices(machine, container.devices) | _of_names(machine, container.named_gpus)


def of_grant(machine: Machine, grant: Grant) -> Mask:
    """For all of its GPUs. Only nodes that have memory now, since cgroup v1 takes no others."""
    if not (machine.possible_gpu_nodes or grant.request.gpu_nodes):
        return 0
    from_plugins = {each.site.path[-1] for each in grant.placement.devices if each.site.path}
    nodes = grant.request.gpu_nodes | _of_devices(machine, grant.devices)
    nodes |= cpulist.union(gpu.nodes for gpu in machine.gpus if gpu.address in from_plugins)
    nodes |= _of_names(machine, grant.variables.get(NVIDIA_VARIABLE, "").split(","))
    return nodes & machine.memory_nodes


def cpuset_mems(machine: Machine, grant: Grant) -> Mask:
    """Empty if its memory is not bound."""
    bound = grant.placement.mems & machine.memory_nodes
    return bound | of_grant(machine, grant) if bound else 0


def _of_devices(machine: Machine, devices: Iterable[Device | DeviceNode]) -> Mask:
    minors = {each.minor for each in devices if (each.type, each.major) == ("c", NVIDIA_MAJOR)}
    return cpulist.union(
        _or_any(machine, [gpu for gpu in machine.gpus if gpu.minor == minor])
        for minor in minors
        if minor < _FIRST_CONTROL_MINOR
    )


def _of_names(machine: Machine, names: Iterable[str]) -> Mask:
    """Only a UUID tells which GPU it is. It takes NVIDIA's library to resolve an index or a MIG instance."""
    return cpulist.union(
        _or_any(machine, [gpu for gpu in machine.gpus if gpu.uuid == name])
        for name in set(names).difference(_NO_GPU)
    )


def _or_any(machine: Machine, found: list[Gpu]) -> Mask:
    return found[0].nodes if found else machine.possible_gpu_nodes
