"""The pools into which the online CPUs fall.

reserved   kept for the host and for management pods
isolated   taken out of the scheduler by isolcpus=; pinned only on request
ordinary   all the rest: pinned by default, and shared while they are not
shared     where every container runs that has no CPUs of its own; never empty
"""

from collections.abc import Mapping
from typing import NamedTuple

from agent.policy import settings
from agent.policy.config import Config
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM, Machine


class Pools(NamedTuple):
    machine: Machine
    reserved: Mask
    isolated: Mask
    ordinary: Mask
    min_shared: int
    capacity: Mapping[str, Mapping[int, int]]  # bytes that containers may be charged, by kind and node

    @classmethod
    def of(cls, machine: Machine, reserved: Mask, min_shared: int = 1) -> "Pools":
        reserved &= machine.online
        isolated = machine.isolated & ~reserved
        ordinary = machine.online & ~reserved & ~isolated
        return cls(machine, reserved, isolated, ordinary, min_shared, machine.capacity)

    @classmethod
    def configured(cls, machine: Machine, config: Config) -> "Pools":
        """With all that the configuration keeps for the host, memory included."""
        pools = cls.of(machine, config.cpu.reserved or 0, config.cpu.min_shared)
        kept = config.memory
        ram = {
            node: max(size - kept.reserved_on.get(node, kept.reserved), 0)
            for node, size in machine.capacity.get(RAM, {}).items()
        }
        return pools._replace(capacity={**machine.capacity, RAM: ram}) if ram else pools

    def pinnable(self, pool: str) -> Mask:
        """With no ordinary CPUs, the isolated ones are there to pin."""
        return self.isolated if pool == settings.ISOLATED or not self.ordinary else self.ordinary

    def kept_shared(self, pool: str) -> int:
        """How many of that pool's CPUs may not be pinned."""
        if self.ordinary:
            return 0 if pool == settings.ISOLATED else self.min_shared
        return 0 if self.reserved else self.min_shared

    def shared(self, held: Mask) -> Mask:
        # Past the first two, CPUs have gone offline, and anything is better than an empty cpuset.
        return (
            self.ordinary & ~held
            or self.reserved & ~held
            or self.machine.online & ~held
            or self.machine.online
        )
