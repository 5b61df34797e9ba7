"""Keeps what observe mode would have decided apart from what was decided."""

import contextlib
import os

from agent.state.checkpoint import Checkpoint

_SCRATCH = "observed"


def folders(state_dir: str, run_dir: str, *, observing: bool) -> tuple[str, str]:
    """The state and run directories for this mode. The other mode's record goes out of date from here on."""
    scratch = os.path.join(run_dir, _SCRATCH)
    if not observing:
        if os.path.exists(scratch):
            import shutil  # which is slow

            shutil.rmtree(scratch, ignore_errors=True)
        return state_dir, run_dir
    with contextlib.closing(Checkpoint(state_dir, run_dir)) as real:
        ledger = real.load()
        ledger.note(synchronized=False, doors=(), sent="")
        if changes := ledger.changes():
            real.commit(changes)
    return scratch, scratch
