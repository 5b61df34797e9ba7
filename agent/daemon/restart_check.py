"""Has the dry run find the running containers that would be refused at their next restart.

It takes seconds on a full node, so it runs in a process of its own, and no event waits for it.
"""

import json
import os
import sys

import anyio

from agent.daemon.restart_need import RestartNeed
from agent.engine.core import Engine
from agent.retry import RetryTask

_DELAY = 0.2  # lets the event that has noticed a change go first
_LONGEST_RUN = 120
_LONGEST_WAIT = 10  # of a command


class RestartCheck(RetryTask):
    def __init__(self, engine: Engine, need: RestartNeed) -> None:
        # The second delay is for a change that comes during the first run.
        super().__init__(need.needed, self._check, (_DELAY, _DELAY))
        self._view, self._maintenance = engine.view, engine.maintenance
        self._need = need

    def request(self) -> None:
        """For what the agent is not told of, such as the loss of a device."""
        self._need.requested = True
        self.consider()

    async def wait(self) -> None:
        """Lets a command that follows a change, or a repair, show its effect."""
        if self._maintenance.restart_check_failed:
            self._need.requested = True
        self.consider()
        if self._maintenance.restart_check_is_outdated or self._maintenance.restart_check_found_any:
            with anyio.move_on_after(_LONGEST_WAIT):
                while self.busy:
                    await anyio.sleep(0.02)

    async def _check(self) -> None:
        self._need.requested = False
        inputs, digest = self._maintenance.restart_check_inputs, self._need.digest
        has_pods = any(not grant.standalone for grant in self._view.ledger.grants.rows.values())
        found, failure = await self._dry_run() if has_pods else ({}, "")
        refusals = {key: refusal for key, refusal in found.items() if refusal}
        restartable = tuple(key for key in found if key not in refusals)
        self._maintenance.note_restart_check(inputs, refusals, restartable, failure)
        self._need.note_run(digest)

    async def _dry_run(self) -> tuple[dict[str, str], str]:
        """What `agent.doctor.restarts` prints, or why that is not known."""
        command = [sys.executable, "-I", "-m", "agent.doctor.restarts", self._maintenance.configuration_file]
        # It copies the checkpoint, and the unit's sandbox has no other place for that.
        variables = {**os.environ, "TMPDIR": self._view.paths.run_dir}
        try:
            with anyio.fail_after(_LONGEST_RUN):
                done = await anyio.run_process(command, env=variables, check=False)
        except TimeoutError:
            return {}, f"the dry run has not ended in {_LONGEST_RUN} seconds"
        except OSError as error:
            return {}, f"the dry run cannot start: {error}"
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return {}, last_line or f"the dry run has ended with status {done.returncode}"
        return json.loads(done.stdout), ""
