"""`bayplan simulate`."""

import dataclasses
import sys
from argparse import ArgumentParser, Namespace

from agent.cli import simulate_output, terminal
from agent.config_files import DEFAULT
from agent.errors import SetupError
from agent.simulate import documents, kubelet, manifests, node, report
from agent.text import printable

REFUSED = 3


def declare_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help=f"default: {DEFAULT} for this machine, none for another"
    )


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="MANIFEST", help="a file or folder; default: standard input"
    )
    machine = parser.add_mutually_exclusive_group()
    machine.add_argument("--shape", help='a made-up machine, such as "2 sockets, 32 cores, SMT"')
    machine.add_argument("--sysfs", metavar="FOLDER", help="a copy of another machine's sys/")
    parser.add_argument("-n", "--namespace", default="default", help="for objects that name none")
    parser.add_argument("--explain", action="store_true", help="say why each container gets what it gets")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: Namespace) -> int:
    if not arguments.files and (sys.stdin is None or sys.stdin.isatty()):
        raise SetupError("there is nothing to simulate; name a manifest, or pipe one in")
    paths = arguments.files or ["-"]
    warnings: list[str] = []
    fields = (each for path in paths for each in documents.read(path, warnings.append))
    workload = manifests.read(fields, arguments.namespace)
    if not workload.pods:
        for warning in warnings:  # a key that is given twice may be the cause
            print(f"warning: {printable(warning)}", file=sys.stderr)
        where = ", ".join("standard input" if path == "-" else path for path in paths)
        found = f", only {', '.join(workload.skipped)}" if workload.skipped else ""
        raise SetupError(
            f"{where}: no pod would run{found}; give a Pod, or a Deployment or the like with replicas"
        )

    warnings += workload.warnings
    with node.engine(
        warnings, shape=arguments.shape, folder=arguments.sysfs, file=arguments.config
    ) as engine:
        started = kubelet.start_pods(engine, workload.pods)
        warnings += kubelet.admission_warnings(engine, workload.pods)
        result = report.build(engine, started, workload.skipped, warnings)
    if arguments.json:
        terminal.print_json(dataclasses.asdict(result))
    else:
        simulate_output.show(result, terminal.console(), explain=arguments.explain)
    return REFUSED if result.refused else 0
