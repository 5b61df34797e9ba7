"""The pools into which the online CPUs fall.

reserved   kept for the host and for management pods
isolated   taken out of the scheduler by isolcpus=; pinned only on request
ordinary   all the rest: pinned by default, and shared while they are not
shared     where every container runs that has no CPUs of its own; never empty
"""

from typing import NamedTuple

from agent.policy import settings
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class Pools(NamedTuple):
    machine: Machine
    reserved: Mask
    isolated: Mask
    ordinary: Mask
    min_shared: int

    @classmethod
    def of(cls, machine: Machine, reserved: Mask, min_shared: int = 1) -> "Pools":
        reserved &= machine.online
        isolated = machine.isolated & ~reserved
        return cls(machine, reserved, isolated, machine.online & ~reserved & ~isolated, min_shared)

    def pinnable(self, pool: str) -> Mask:
        """With no ordinary CPUs, the isolated ones are there to pin."""
        return self.isolated if pool == settings.ISOLATED or not self.ordinary else self.ordinary

    def shared(self, held: Mask) -> Mask:
        # Past the first two, CPUs have gone offline under us, and anything beats an empty cpuset.
        return (
            self.ordinary & ~held
            or self.reserved & ~held
            or self.machine.online & ~held
            or self.machine.online
        )
