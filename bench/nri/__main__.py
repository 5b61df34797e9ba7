"""Times `bayplan serve` from the runtime's side of the NRI socket, beside a plugin that does nothing."""

import argparse
import compileall
import os
import shlex
import subprocess
import sys

import agent
from bench.nri import report
from bench.nri.node import BAYPLAN, NOTHING, Subject
from bench.nri.rows import ROWS, Effort


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.nri", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    add("--running", type=int, nargs="+", default=[10, 250, 2500], metavar="N", help="containers")
    add("--rounds", type=int, default=40, help="lives for each figure")
    add("--pause", type=float, default=30, metavar="MS", help="before each event; default: %(default)s")
    add("--starts", type=int, default=20, help="cold starts, or Synchronizes, for each figure")
    add("--events", type=int, default=100_000, help="for the busy memory")
    add("--idle-seconds", type=float, default=10, help="how long to count wake-ups")
    add("--bayplan", metavar="PROGRAM", help="an installed one; default: this checkout, compiled first")
    add("--disk", default="/var/tmp", metavar="FOLDER", help="for the checkpoint; default: %(default)s")
    add("--profile", metavar="FOLDER", default="", help="profile the agent in the timed rows, which slows it")
    add(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="another plugin; {socket}, {host_root}, {state_dir} and {run_dir} are filled in, "
        "or {config} for another release of bayplan",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}; use {', '.join(ROWS)}")
    return arguments


def main() -> None:
    arguments = _arguments()
    python, disk = shlex.quote(sys.executable), arguments.disk
    if not arguments.bayplan:
        compileall.compile_dir(os.path.dirname(agent.__file__), quiet=1)
    if arguments.profile:
        os.makedirs(arguments.profile, exist_ok=True)
    program = shlex.quote(arguments.bayplan) if arguments.bayplan else f"{python} -m agent"
    subjects = [
        Subject(BAYPLAN, f"{program} serve --config {{config}}", disk, arguments.profile),
        Subject(NOTHING, f"{python} -m bench.nri.nothing {{socket}}", disk),
        *(Subject(name, command, disk) for name, command in arguments.peer),
    ]
    effort = Effort(
        sorted(arguments.running),
        arguments.rounds,
        arguments.starts,
        arguments.events,
        arguments.idle_seconds,
        arguments.pause / 1000,
    )
    kind = subprocess.check_output(["df", "--output=fstype", disk], text=True).split()[-1]
    print(f"{len(os.sched_getaffinity(0))} CPUs, load {os.getloadavg()[0]:.1f}, the checkpoint on {kind}\n")
    results: report.Results = {}
    for row in arguments.rows or ROWS:
        print(f"measuring {row}", file=sys.stderr)
        for name, (title, running, samples) in ROWS[row](subjects, effort):
            results.setdefault(title, {}).setdefault(running, {})[name] = samples
    print(*report.table(results, subjects), sep="\n")


main()
