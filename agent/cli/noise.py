"""`bayplan noise`.

Until it has found the pod, it may be running on the pod's CPUs. So what only prints is imported afterwards.
"""

import contextlib
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator

from agent import config_files
from agent.cli import pod_argument
from agent.errors import SetupError, counted, quoted
from agent.noise import ranking, watch
from agent.topology import cpulist

_LONGEST = 600
_THREADS_LISTED = 32
_STOPPED = {
    watch.ENDED: "a pinned container of the pod ended",
    watch.CHANGED: "the pod's CPUs or pinned containers changed",
    watch.INTERRUPTED: "it was interrupted",
}


def declare(parser: ArgumentParser) -> None:
    pod_argument.declare(parser)
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=10,
        metavar="N",
        help=f"how long to watch, from 1 to {_LONGEST}; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: Namespace) -> int:
    paths = config_files.find_paths(arguments.config)
    if os.geteuid() and paths.host_root == "/":
        raise SetupError("only root can see what runs on a pod's CPUs; use sudo")
    if config_files.in_force(arguments.config).config.agent.mode == "observe":
        raise SetupError('bayplan pins no pod while agent.mode is "observe"; set it to "apply" first')
    namespace, pod = pod_argument.read(arguments)
    with _progress(arguments.seconds) as progress:
        report = watch.run(paths, namespace, pod, arguments.seconds, progress)
    if arguments.json:
        from agent.cli import terminal

        terminal.print_json(_as_json(report))
    else:
        _show(report)
    if report.stopped == watch.INTERRUPTED:
        return 130
    return 3 if _count(report, ranking.FOREIGN) else 0


def _seconds(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and 1 <= int(text) <= _LONGEST):
        raise ArgumentTypeError(f"use a whole number from 1 to {_LONGEST}, not {quoted(text)}")
    return int(text)


@contextlib.contextmanager
def _progress(seconds: int) -> Iterator[Callable[[int], None]]:
    width = 0

    def show(passed: int) -> None:
        nonlocal width
        if sys.stderr.isatty():
            line = f"watching: {passed} of {seconds} s"
            width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)


def _count(report: watch.Report, kind: str) -> int:
    return len({thread for each in report.sources if each.kind == kind for thread in each.threads})


def _as_json(report: watch.Report) -> dict[str, object]:
    pod = report.target
    return {
        "namespace": pod.namespace,
        "pod": pod.pod,
        "uid": pod.uid,
        "cpus": cpulist.render(pod.cpus),
        "containers": [{"name": each.name, "cpus": cpulist.render(each.cpus)} for each in pod.pinned],
        "seconds": round(report.seconds, 3),
        "stopped": report.stopped,
        "traced": report.traced,
        "lost_events": report.lost_events,
        "blind_spots": report.blind_spots,
        "foreign_threads": _count(report, ranking.FOREIGN),
        "sources": [
            {
                "kind": each.kind,
                "name": each.name,
                "owner": each.owner,
                "detail": each.detail,
                "cpus": cpulist.render(each.cpus),
                "count": each.times,
                "seconds": None if each.nanoseconds is None else each.nanoseconds / 1e9,
                "threads": each.threads[:_THREADS_LISTED],
                "remedy": each.remedy.text,
                "setting": each.remedy.setting,
                "boot_parameter": each.remedy.boot_parameter,
            }
            for each in report.sources
        ],
    }


def _show(report: watch.Report) -> None:
    from agent.cli import terminal

    console, pod = terminal.console(), report.target
    foreign, unknown = _count(report, ranking.FOREIGN), _count(report, ranking.UNKNOWN)
    found = counted(foreign, "foreign thread") if foreign else "no foreign thread seen"
    if unknown:
        found += f", and {counted(unknown, 'thread')} with no known owner"
    watched = f"{cpulist.named('CPU', pod.cpus)} for {report.seconds:.1f} s"
    terminal.say(console, f"{pod.namespace}/{pod.pod}, {watched}: {found}", "bold")
    if report.stopped:
        terminal.say(console, f"note: the watch stopped early, since {_STOPPED[report.stopped]}", "yellow")
    for blind_spot in report.blind_spots:
        terminal.say(console, f"note: {blind_spot}", "yellow")
    if not report.sources:
        return
    rows = [
        terminal.Row(_cells(each), "red" if each.kind == ranking.FOREIGN else "") for each in report.sources
    ]
    titles, *lines = terminal.aligned(("TIME", "COUNT", "CPUS", "KIND", "NAME", "OWNER", "DETAIL"), rows)
    console.print()
    terminal.say(console, *titles)
    for line, source in zip(lines, report.sources, strict=True):
        terminal.say(console, *line)
        terminal.say(console, f"    remedy: {source.remedy.text}", "dim")


def _cells(source: ranking.Source) -> list[str]:
    time = "-" if source.nanoseconds is None else f"{source.nanoseconds / 1e6:.3f}ms"
    count = "-" if source.times is None else str(source.times)
    return [time, count, cpulist.render(source.cpus), source.kind, source.name, source.owner, source.detail]
