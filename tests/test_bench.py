"""The benchmark still runs, and judges rightly. Its times mean nothing here."""

import subprocess
import sys
from pathlib import Path

from bench.nri import report
from bench.nri.rows import ROWS


def test_every_row_gives_its_figures(tmp_path):
    rows = [row for row in ROWS if row != "starved"]  # which would starve the other tests too
    tiny = [
        "--running=3",
        "--rounds=2",
        "--starts=1",
        "--events=9",
        "--idle-seconds=0.01",
        f"--disk={tmp_path}",
    ]
    command = [sys.executable, "-m", "bench.nri", *rows, *tiny]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    table = {cells[0]: cells[1:] for line in output.splitlines() if (cells := line[2:].split(" | "))[1:]}
    assert table.keys() >= {*report.TARGETS, *report.AT_MOST_TWICE} - {"Cold start, starved, ms"}


def test_a_peer_is_shown_with_its_ratio():
    results = {"Synchronize, ms": {250: {"bayplan": [2, 2, 3], "peer": [100]}}}
    *_, row = report.table(results, ["bayplan", "peer"])
    assert row == "| Synchronize, ms | 250 | 2.00 / 3.00 | 100.00 (50.0x) | 40 | met |"


def test_a_target_is_missed_by_a_slow_median_or_by_growth():
    def verdict(title, running, samples):
        usual = {250: {"bayplan": [0.8]}}
        results = {"Create, shared, ms": usual, title: usual | {running: {"bayplan": samples}}}
        return report.verdict(title, running, results)[1]

    assert verdict("Create, shared, ms", 250, [0.9, 0.9, 50]) == "met"
    assert verdict("Create, shared, ms", 250, [0.9, 1.1, 1.1]) == "MISSED"
    assert verdict("Create, shared, ms", 2500, [1.6]) == "MISSED"
    assert [verdict("Create, local, ms", 250, [each]) for each in (1.5, 1.7)] == ["met", "MISSED"]
    assert verdict("Synchronize, ms", 2500, [8]) == "met"
    assert verdict("Cold start, starved, ms", 250, [900, 900, 1700]) == "MISSED"
