"""`bayplan status`."""

import contextlib
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from agent import config_files
from agent.api import client
from agent.cli import container_list, cpu_map, terminal
from agent.errors import SetupError, counted
from agent.gen.rpc.bayplan import v1
from agent.state import history
from agent.topology.cpulist import parse

_HISTORY_POLL_SECONDS = 0.5
_AGENT_POLL_SECONDS = 5


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-a", "--all", action="store_true", help="list what each container requested, was granted and has"
    )
    parser.add_argument("-w", "--watch", action="store_true", help="show it again whenever it changes")
    parser.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, a line for each change"
    )


def run(arguments: Namespace) -> None:
    console = terminal.console()
    statuses = _changes(arguments.config) if arguments.watch else [_ask(arguments.config)]
    if arguments.watch and console.is_terminal and not (arguments.json or console.is_dumb_terminal):
        with Live(console=console, auto_refresh=False) as live:
            for status in statuses:
                live.update(Text("\n").join(lines(status, console, everything=arguments.all)), refresh=True)
        return
    for status in statuses:
        if arguments.json:
            terminal.print_json(client.as_json(status), one_line=arguments.watch)
            continue
        if arguments.watch:
            terminal.say(console, time.strftime("--- %Y-%m-%d %H:%M:%S"))
        console.print(Text("\n").join(lines(status, console, everything=arguments.all)), soft_wrap=True)


def lines(status: v1.Status, console: Console, *, everything: bool = False) -> Iterator[Text]:
    if status.mode == "observe":
        yield Text(
            'OBSERVING: nothing below is applied, since agent.mode is "observe"', "bold reverse yellow"
        )
    yield from terminal.flow(Text(), list(_summary(status, console)), 0, console.width)
    symbols = cpu_map.UNICODE if console.encoding.startswith("utf") else cpu_map.ASCII
    drawing = cpu_map.CpuMap(status, symbols, console.width)
    yield from drawing.lines()
    if everything and status.containers:
        yield Text()
        yield from container_list.table(status.containers, drawing.owners, console)
    else:
        yield from container_list.lines(status, drawing.owners, drawing.pool_owners, console)
    remarks = [(f"note: {note}", "yellow") for note in _notes(status)]
    remarks += [(terminal.problem_line(client.as_problem(problem)), "red") for problem in status.problem_list]
    if remarks:
        yield Text()
    yield from (Text(terminal.shown(console, remark), style) for remark, style in remarks)


def _notes(status: v1.Status) -> Iterator[str]:
    """Without those that the list of problems has too."""
    listed: dict[tuple[str, str, str], tuple[str, ...]] = {}
    for problem in status.problem_list:
        names = problem.namespace, problem.pod, problem.container
        listed[names] = (*listed.get(names, ()), problem.message)
    for each in status.containers:
        messages = listed.get((each.namespace, each.pod, each.name), ())
        yield from (
            f"{container_list.label(each)}: {note}" for note in each.notes if not note.startswith(messages)
        )


def _summary(status: v1.Status, console: Console) -> Iterator[Text]:
    pools = status.pools or v1.Pools()
    yield Text(terminal.shown(console, status.runtime or "no runtime yet"), "bold")
    cpus = f"{counted(parse(pools.online).bit_count(), 'CPU')}, {parse(pools.exclusive).bit_count()} pinned"
    if status.cpu_pools:
        cpus += f", {sum(parse(pool.cpus).bit_count() for pool in status.cpu_pools)} in named pools"
    yield Text(cpus)
    yield Text(counted(len(status.containers), "container"))
    if status.problems:
        yield Text(counted(len(status.problems), "problem"), "bold red")


def _ask(config: str) -> v1.Status:
    return client.call(config, lambda stub: stub.get_status(v1.GetStatusRequest()))


def _changes(config: str) -> Iterator[v1.Status]:
    """Each status that differs from the last. To spare the agent, it asks rarely unless the history grows."""
    path = os.path.join(config_files.find_paths(config).state_dir, history.FILE)
    version, shown, failure = _file_version(path), _ask(config), ""
    yield shown
    while True:
        for _ in range(round(_AGENT_POLL_SECONDS / _HISTORY_POLL_SECONDS)):
            time.sleep(_HISTORY_POLL_SECONDS)
            if _file_version(path) != version:
                break
        version = _file_version(path)
        try:
            status = _ask(config)
        except SetupError as error:  # as during an upgrade
            if str(error) != failure:
                failure = str(error)
                print(f"bayplan: {failure}; still watching", file=sys.stderr)
            continue
        if status != shown or failure:
            shown, failure = status, ""
            yield status


def _file_version(path: str) -> object:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size
    return None
