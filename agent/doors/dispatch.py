"""Both doors, as the agent's service sees them."""

from functools import cached_property
from typing import TYPE_CHECKING

from agent.doors.nri import handlers as nri
from agent.doors.oci.discovery import Discovery
from agent.engine.core import Engine
from agent.hooks import bypass, protocol, relay_control
from agent.placement.records import NRI

if TYPE_CHECKING:
    from agent.doors.oci import handlers as oci


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._nri, self._discovery = engine, nri.Handlers(engine), Discovery(engine)

    @cached_property
    def _oci(self) -> "oci.Handlers":
        from agent.doors.oci import handlers

        return handlers.Handlers(self._engine, self._discovery)

    @property
    def bypassed(self) -> bool:
        """The ledger is then out of date, so nothing is to be mended by it."""
        paths = self._engine.environment.source.paths
        return bypass.is_on(paths.run_dir, paths.state_dir)

    def handle(self, flagged: int, body: bytes) -> tuple[int, bytes]:
        self._discovery.catch_up()
        if flagged & protocol.KIND != protocol.OCI:
            return self._nri.handle(flagged, body)
        try:
            return self._oci.handle(flagged, body)
        finally:
            self.brief()

    def ask_for_containers(self) -> bool:
        """Has the relay resynchronize, if it is connected and its containers are not known."""
        if NRI in self._engine.ledger.node_state.doors or self.bypassed or not self._discovery.nri_is_up:
            return False
        return relay_control.wake(self._engine.environment.source.paths.run_dir, relay_control.SYNCHRONIZE)

    def brief(self) -> None:
        self._nri.fallback_writer.refresh()

    def catch_up(self) -> None:
        if not self.bypassed:
            self._discovery.catch_up()

    def reconcile(self) -> None:
        if self.bypassed:
            return
        if self._discovery.in_use:
            self._discovery.sweep(everything=True)
        self._engine.reconcile()
        if self._discovery.in_use:
            self._discovery.look()

    def deliver_without_nri(self, *, nri_can: bool) -> bool:
        """Writes the orders that are owed to the cgroups, if no NRI reply can be had to carry them."""
        if direct := self._discovery.in_use and not (nri_can and self._discovery.nri_is_up):
            self._oci.deliver_owed()
        return direct
