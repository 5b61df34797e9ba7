"""Both doors, as the agent's service sees them."""

from functools import cached_property
from typing import TYPE_CHECKING

from agent.engine.events import Engine
from agent.hooks import bell, bypass, channel
from agent.hooks.nri import handlers as nri
from agent.hooks.oci.survey import Survey
from agent.placement.ledger import NRI

if TYPE_CHECKING:
    from agent.hooks.oci import handlers as oci


class Doors:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._nri, self._survey = engine, nri.Handlers(engine), Survey(engine)

    @cached_property
    def _oci(self) -> "oci.Handlers":
        from agent.hooks.oci import handlers

        return handlers.Handlers(self._engine, self._survey)

    @property
    def bypassed(self) -> bool:
        """The ledger is then out of date, so nothing is to be mended by it."""
        paths = self._engine.around.source.paths
        return bypass.is_on(paths.run_dir, paths.state_dir)

    def handle(self, flagged: int, body: bytes) -> tuple[int, bytes]:
        self._survey.catch_up()
        if flagged & channel.KIND != channel.OCI:
            return self._nri.handle(flagged, body)
        try:
            return self._oci.handle(flagged, body)
        finally:
            self.brief()

    def ask_for_containers(self) -> bool:
        """Has the relay resynchronize, if it is connected and its containers are not known."""
        if NRI in self._engine.ledger.facts.doors or self.bypassed or not self._survey.nri_is_up:
            return False
        return bell.ring(self._engine.around.source.paths.run_dir, bell.SYNCHRONIZE)

    def brief(self) -> None:
        self._nri.briefing.refresh()

    def catch_up(self) -> None:
        if not self.bypassed:
            self._survey.catch_up()

    def reconcile(self) -> None:
        if self.bypassed:
            return
        if self._survey.in_use:
            self._survey.sweep(everything=True)
        self._engine.reconcile()
        if self._survey.in_use:
            self._survey.look()

    def deliver_without_nri(self, *, nri_can: bool) -> bool:
        """Writes the orders that are owed to the cgroups, if no NRI reply can be had to carry them."""
        if direct := self._survey.in_use and not (nri_can and self._survey.nri_is_up):
            self._oci.deliver_owed()
        return direct
