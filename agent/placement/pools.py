"""The pools into which the online CPUs fall.

reserved   kept for the host and for management pods
isolated   taken out of the scheduler by isolcpus=; pinned only on request
ordinary   all the rest: pinned by default, and shared while they are not
shared     where every container runs that has no CPUs of its own; never empty

Named pools take their CPUs from the ordinary ones, as pinned containers do. The ledger has which.
"""

from collections.abc import Mapping
from typing import NamedTuple

from agent.policy import settings
from agent.policy.config import Config
from agent.policy.cpu_pools import CpuPool
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM, Machine


class Pools(NamedTuple):
    machine: Machine
    reserved: Mask
    isolated: Mask
    ordinary: Mask
    min_shared: int
    capacity: Mapping[str, Mapping[int, int]]  # bytes that containers may be charged, by kind and node
    pinned_last: Mask = 0  # the ordinary CPUs that the host needs, though they are not reserved
    # The same as the nodes can really back it, beside what unbound containers and the host use. It is
    # measured for one decision, and has only the kinds that were read.
    usable: Mapping[str, Mapping[int, int]] = {}
    named: Mapping[str, CpuPool] = {}
    surplus: Mask = 0  # for one decision: the CPUs of named pools on which it may pin

    @classmethod
    def of(cls, machine: Machine, reserved: Mask, min_shared: int = 1) -> "Pools":
        reserved &= machine.online
        isolated = machine.isolated & ~reserved
        ordinary = machine.online & ~reserved & ~isolated
        capacity = {
            kind: {node: size for node, size in sizes.items() if machine.host_memory_nodes >> node & 1}
            for kind, sizes in machine.capacity.items()
        }
        return cls(machine, reserved, isolated, ordinary, min_shared, capacity)

    @classmethod
    def configured(cls, machine: Machine, config: Config) -> "Pools":
        """With all that the configuration keeps for the host, memory included."""
        pools = cls.of(machine, config.cpu.reserved or 0, config.cpu.min_shared)
        pinned_last = _host_cpus(machine, config.cpu.host_millicpus) & pools.ordinary
        pools = pools._replace(pinned_last=pinned_last, named=config.cpu_pools)
        kept = config.memory
        ram = {
            node: max(size - kept.reserved_on.get(node, kept.reserved), 0)
            for node, size in pools.capacity.get(RAM, {}).items()
        }
        return pools._replace(capacity={**pools.capacity, RAM: ram}) if ram else pools

    def within(self, allowed: Mask) -> "Pools":
        """For a node whose pods the kernel keeps on some CPUs. The others are neither pinned nor shared."""
        if not self.ordinary & allowed:
            return self
        return self._replace(
            isolated=self.isolated & allowed,
            ordinary=self.ordinary & allowed,
            pinned_last=self.pinned_last & allowed,
        )

    @property
    def fixed(self) -> Mask:
        """The CPUs that the configuration names for named pools."""
        return cpulist.union(pool.cpus for pool in self.named.values()) if self.named else 0

    def pinnable(self, pool: str) -> Mask:
        """With no ordinary CPUs, the isolated ones are there to pin."""
        return self.isolated if pool == settings.ISOLATED or not self.ordinary else self.ordinary

    def kept_shared(self, pool: str) -> int:
        """How many of that pool's CPUs may not be pinned."""
        if self.ordinary:
            return 0 if pool == settings.ISOLATED else self.min_shared
        return 0 if self.reserved else self.min_shared

    def shared(self, taken: Mask) -> Mask:
        """`taken` are the CPUs of pinned containers and of named pools."""
        # Past the first two, CPUs have gone offline, and anything is better than an empty cpuset.
        return (
            self.ordinary & ~taken
            or self.reserved & ~taken
            or self.machine.online & ~taken
            or self.machine.online
        )


def _host_cpus(machine: Machine, millicpus: int) -> Mask:
    """Those that nohz_full= leaves for the kernel's work, and the lowest cores up to the reserved amount."""
    usable = machine.online & ~machine.isolated
    cpus = usable & ~machine.tickless if machine.tickless else 0
    for core in sorted(machine.cores_of(usable), key=cpulist.lowest) if millicpus else ():
        if 1000 * cpus.bit_count() >= millicpus:
            break
        cpus |= core
    return cpus
