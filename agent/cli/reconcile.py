"""`bayplan reconcile`."""

from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import terminal
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of lines")


def run(arguments: Namespace) -> None:
    outcome = client.call(arguments.config, lambda stub: stub.reconcile(v1.ReconcileRequest()))
    if getattr(arguments, "json", False):  # other commands end with this one
        terminal.print_json(client.as_json(outcome))
        return
    console = terminal.console()
    for repair in outcome.repairs:
        terminal.say(console, f"repaired: {repair}", "yellow")
    for problem in outcome.problems:
        terminal.say(console, f"problem: {problem}", "red")
