"""The benchmark still runs, and judges rightly. Its times mean nothing here."""

import subprocess
import sys
from pathlib import Path

from bench.nri import report, rest
from bench.nri.node import Subject
from bench.nri.rows import ROWS


def test_every_row_gives_its_figures(tmp_path):
    # The first would starve the other tests too, and the second waits for minutes.
    rows = [row for row in ROWS if row not in ("starved", "rest")]
    tiny = [
        "--running=3",
        "--rounds=2",
        "--starts=1",
        "--pause=1",
        "--events=9",
        "--idle-seconds=0.01",
        f"--disk={tmp_path}",
    ]
    command = [sys.executable, "-m", "bench.nri", *rows, *tiny]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    table = {cells[0]: cells[1:] for line in output.splitlines() if (cells := line[2:].split(" | "))[1:]}
    ratios = (title for title, _ in report.AGAINST_PEERS | report.AGAINST_FIRST_RELEASE)
    left_out = {"Cold start, starved, ms", rest.HOUR, rest.HOUR_WITH_VIEW}
    assert table.keys() >= {*ratios, *report.TARGETS, *report.AT_MOST_TWICE} - left_out


def test_the_target_is_a_ratio_to_the_fastest_peer_and_not_to_another_release():
    commands = {"bayplan": "{config}", "nothing": "", "0.1.0": "{config}", "slow": "", "fast": ""}
    subjects = [Subject(name, command, "") for name, command in commands.items()]

    def row(title, ours):
        medians = {"bayplan": ours, "nothing": [0.3], "0.1.0": [3], "slow": [100], "fast": [36]}
        return list(report.table({title: {250: medians}}, subjects))[-1]

    assert row("Create, shared, ms", [1, 1, 50]) == (
        "| Create, shared, ms | 250 | 1.00 / 50.00 | 0.30 | 3.00 (3.0x) | 100.00 (100.0x) | 36.00 (36.0x) "
        "| 30x fast | met |"
    )
    assert row("Create, shared, ms", [1, 1.3, 1.3]).endswith("| 30x fast | MISSED |")
    assert row("Cold start, ms", [1.4]).endswith("| 2x 0.1.0 | met |")
    assert row("Cold start, ms", [1.6]).endswith("| 2x 0.1.0 | MISSED |")


def test_a_target_is_missed_by_a_slow_median_or_by_growth():
    def verdict(title, running, samples):
        usual = {250: {"bayplan": [0.8]}}
        results = {"Create, shared, ms": usual, title: usual | {running: {"bayplan": samples}}}
        return report.verdict(title, running, results)[1]

    assert verdict("Synchronize, ms", 250, [39, 39, 500]) == "met"
    assert verdict("Synchronize, ms", 250, [39, 41, 41]) == "MISSED"
    assert verdict("Create, shared, ms", 2500, [1.6]) == "MISSED"
    assert [verdict("Create, local, ms", 250, [each]) for each in (1.5, 1.7)] == ["met", "MISSED"]
    assert verdict("Synchronize, ms", 2500, [8]) == "met"
    assert verdict("Cold start, starved, ms", 250, [900, 900, 1700]) == "MISSED"
