"""Passes each request to its door's handlers, and keeps the fallback file current afterwards."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from agent.doors.fallback_file import FallbackWriter
from agent.doors.oci.discovery import Discovery
from agent.engine.core import Engine
from agent.hooks import bypass, protocol, relay_control
from agent.placement.records import NRI

if TYPE_CHECKING:
    from agent.doors.nri import handlers as nri
    from agent.doors.oci import handlers as oci


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._paths = engine, engine.view.paths
        self._discovery = Discovery(engine)
        self._fallback_file = FallbackWriter(engine)

    @cached_property
    def _nri(self) -> "nri.Handlers":
        from agent.doors.nri import handlers

        return handlers.Handlers(self._engine, self._discovery.unknown_standalone)

    @cached_property
    def _oci(self) -> "oci.Handlers":
        from agent.doors.oci import handlers

        return handlers.Handlers(self._engine, self._discovery)

    @property
    def bypassed(self) -> bool:
        """The ledger is then out of date, so nothing may be repaired by it."""
        return bypass.is_on(self._paths.run_dir, self._paths.state_dir)

    @property
    def _awaits_nri(self) -> bool:
        """A bundle lacks its pod's annotations and labels, so NRI's list goes first if that is on its way."""
        return NRI not in self._engine.view.ledger.node_state.doors and self._discovery.nri_is_up

    def handle(
        self, flagged: int, body: bytes, reply_early: Callable[[bytes], None] | None = None
    ) -> tuple[int, bytes]:
        """From a request's kind with its flags, and its body, to the reply's.

        Where the rest of an event need not be waited for, `reply_early` gets the same body sooner.
        """
        is_oci = flagged & protocol.KIND == protocol.OCI
        if is_oci or not self._awaits_nri:
            self._discovery.catch_up()
        if not is_oci and self._nri.needs_synchronize(flagged):
            return protocol.NEED_SYNC, b""
        try:
            if is_oci:
                return self._oci.handle(flagged, body)
            return self._nri.handle(flagged, body, reply_early)
        finally:
            self.refresh_fallback_file()

    def ask_for_containers(self) -> bool:
        """Has the relay resynchronize, if it is connected and its containers are not known."""
        if self.bypassed or not self._awaits_nri:
            return False
        return relay_control.wake(self._paths.run_dir, relay_control.SYNCHRONIZE)

    def refresh_fallback_file(self) -> None:
        self._fallback_file.refresh()

    def catch_up(self) -> None:
        if not self.bypassed:
            if not self._awaits_nri:
                self._discovery.catch_up()
            self._engine.maintenance.follow_configuration()
            self.refresh_fallback_file()

    def reconcile(self) -> None:
        if self.bypassed:
            return
        if self._discovery.in_use:
            self._discovery.sweep(everything=True)
        self._discovery.sweep_ended_pods()
        self._engine.operations.reconcile()
        if self._discovery.in_use and not self._awaits_nri:
            self._discovery.look()

    def write_direct_updates(self) -> None:
        """For when no pending update needs the runtime, so that none is left for a reply."""
        self._engine.take_pending_updates()

    def write_updates_without_nri(self, *, nri_can: bool) -> bool:
        """Writes the pending updates to the cgroups, if no NRI reply can carry them. Says if it has."""
        direct = self._discovery.in_use and not (nri_can and self._discovery.nri_is_up)
        if direct:
            self._oci.write_pending_updates()
        return direct
