"""`bayplan status`."""

from argparse import ArgumentParser, Namespace

from rich.console import Console
from rich.table import Table
from rich.text import Text

from agent.cli import client, terminal
from agent.gen.rpc.bayplan import v1
from agent.policy import settings


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: Namespace) -> None:
    status = client.call(arguments.config, lambda stub: stub.get_status(v1.GetStatusRequest()))
    if arguments.json:
        client.print_json(status)
    else:
        show(status, Console(highlight=False))


def show(status: v1.Status, console: Console) -> None:
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold")
    summary.add_column(overflow="fold")
    summary.add_row("runtime", _plain(status.runtime or "none yet"))
    for node in status.nodes:
        summary.add_row(f"node {node.id}", node.cpus or "no CPUs")
    for pool in "reserved", "isolated", "shared", "exclusive":
        if cpus := getattr(status.pools, pool):
            summary.add_row(pool, cpus)
    console.print(summary)
    if status.containers:
        console.print()
        console.print(_containers(status.containers))
    for each in status.containers:
        for note in each.notes:
            terminal.say(console, f"note: {_label(each)}: {note}", "yellow")
    for problem in status.problems:
        terminal.say(console, f"problem: {problem}", "red")


def _containers(containers: list[v1.Container]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in "CONTAINER", "POOL", "SETTING", "REQUESTED", "GRANTED", "ACTUAL":
        table.add_column(title, overflow="fold")
    for each in sorted(containers, key=lambda each: each.pool not in settings.PINNED):
        rows = [(it.name, it.requested, it.granted, it.actual or "-") for it in each.settings]
        rows += [("device", "", path, "") for path in each.devices]
        rows += [("profile", "", each.profile, "")] if each.profile else []
        for number, row in enumerate(rows):
            table.add_row(*map(_plain, (*(("", "") if number else (_label(each), each.pool)), *row)))
    return table


def _label(container: v1.Container) -> str:
    return f"{container.namespace}/{container.pod}/{container.name}"


def _plain(text: str) -> Text:
    return Text(terminal.printable(text))
