"""`bayplan doctor`."""

import os
from argparse import ArgumentParser, Namespace

from rich.console import Console

from agent import config_files
from agent.api import client
from agent.cli import terminal
from agent.doctor import report
from agent.doctor.findings import ADVICE, OK, PROBLEM, WARNING
from agent.errors import SetupError

_STYLES = {OK: "", ADVICE: "cyan", WARNING: "yellow", PROBLEM: "red"}


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of sentences")
    parser.add_argument(
        "--try-partition", action="store_true", help="isolate one shared CPU for a moment, as a test"
    )


def run(arguments: Namespace) -> int:
    main = os.path.abspath(arguments.config)
    if os.geteuid() and config_files.find_paths(main).host_root == "/":
        raise SetupError("the runtime and the kubelet show themselves only to root; use sudo")
    found = report.make(main, try_partition=arguments.try_partition)
    healthy = all(finding.level != PROBLEM for finding in found.findings)
    if arguments.json:
        lists = {
            name: [row._asdict() for row in getattr(found, name)]
            for name in ("findings", "refused", "ignored")
        }
        admit = {"file": found.file, "toml": found.toml}
        problems = [client.as_json(problem) for problem in found.problems]
        terminal.print_json({"healthy": healthy, **lists, "admit": admit, "problem_list": problems})
    else:
        _show(found, terminal.console())
    return 0 if healthy else 3


def _show(found: report.Report, console: Console) -> None:
    def heading(text: str) -> None:
        console.print()
        terminal.say(console, text, "bold")

    width = max(len(finding.check) for finding in found.findings)
    for check, level, message, remedy in found.findings:
        terminal.say(console, f"{level:7}  {check:{width}}  {message}", _STYLES[level])
        if remedy:
            terminal.say(console, f"{'':{width + 11}}remedy: {remedy}")
    if found.ignored:
        heading("Annotations that are not honoured:")
    for ignored in found.ignored:
        terminal.say(console, f"  {'/'.join(ignored[:3])}: {ignored.message}")
    if found.refused:
        heading("Would be refused at the next restart:")
    for refused in found.refused:
        terminal.say(console, f"  {'/'.join(refused[:3])}: {refused.message}")
        if refused.obstacle not in ("", refused.message):
            terminal.say(console, f"    and even with permission: {refused.obstacle}")
    if found.toml:
        helped = sum(not refused.obstacle for refused in found.refused)
        heading(f"This admits {helped} of them. If they should have it, save it as {found.file}:")
        console.print()
        for line in found.toml.splitlines():
            terminal.say(console, line)
