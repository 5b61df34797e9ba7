"""The configuration and the machine, as they are at this moment."""

import logging

from agent.host import device_nodes, kernel
from agent.placement.pools import Pools
from agent.policy.config import Config
from agent.policy.config_files import Source
from agent.policy.devices import Device
from agent.topology import sysfs
from agent.topology.machine import Machine

log = logging.getLogger(__name__)


class Surroundings:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.root = source.paths.host_root
        self.config: Config = source.current()
        self.pools = self._pools(self._machine())

    def refresh(self, *, memory: bool = False) -> None:
        """`memory` is for huge pages, which come and go without a CPU doing so."""
        config, machine = self.source.current(), self.pools.machine
        if memory or sysfs.online(self.root) != machine.online:
            machine = self._machine()
        if config is not self.config or machine is not self.pools.machine:
            self.config = config
            self.pools = self._pools(machine)

    def device(self, path: str) -> Device | None:
        return device_nodes.lookup(self.root, path)

    def nr_open(self) -> int:
        return kernel.nr_open(self.root)

    def _machine(self) -> Machine:
        machine = sysfs.read(self.root)
        for warning in machine.warnings:
            log.warning("%s", warning)
        return machine

    def _pools(self, machine: Machine) -> Pools:
        return Pools.of(machine, self.config.cpu.reserved or 0, self.config.cpu.min_shared)
