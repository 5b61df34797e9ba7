"""On the agent's PYTHONPATH, this profiles it from a SIGUSR1 to a SIGUSR2."""

import cProfile
import os
import signal

_profile = cProfile.Profile()


def _dump(*_: object) -> None:
    _profile.dump_stats(f"{os.environ['BENCH_PROFILE']}.new")
    os.replace(f"{os.environ['BENCH_PROFILE']}.new", os.environ["BENCH_PROFILE"])
    _profile.clear()


signal.signal(signal.SIGUSR1, lambda *_: _profile.enable())
signal.signal(signal.SIGUSR2, _dump)
