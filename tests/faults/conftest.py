"""Every campaign has a short form. FAULTS is a percentage of its full size, and SEED chooses another run."""

import os
import random
import tempfile
import time
from collections import Counter

import pytest

from tests.fakes.host import Host

pytest.register_assert_rewrite("tests.faults.churn", "tests.faults.node")

SHARE = float(os.environ.get("FAULTS", "0")) / 100
SEED = int(os.environ.get("SEED", "1"))


class Campaign:
    full = SHARE >= 1

    def __init__(self):
        self.chance, self.counts = random.Random(SEED), Counter()

    def size(self, short, full):
        return max(short, round(full * SHARE))


@pytest.fixture
def campaign(request):
    campaign, started = Campaign(), time.monotonic()
    yield campaign
    counts = ", ".join(f"{what} {number:,}" for what, number in sorted(campaign.counts.items()))
    request.node.user_properties.append(("counts", f"{counts} ({time.monotonic() - started:.0f} s)"))


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # short enough for sockets, and quick
        yield Host(folder)


def pytest_terminal_summary(terminalreporter):
    if "FAULTS" in os.environ:
        terminalreporter.section(f"counts, with seed {SEED}")
        for report in terminalreporter.stats.get("", []):
            if counts := dict(report.user_properties).get("counts"):
                terminalreporter.line(f"{report.nodeid.partition('::')[2]}: {counts}")
