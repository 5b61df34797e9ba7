"""`bayplan reconcile`."""

from argparse import Namespace

from rich.console import Console

from agent.cli import client, terminal
from agent.gen.rpc.bayplan import v1


def run(arguments: Namespace) -> None:
    outcome = client.call(arguments.config, lambda stub: stub.reconcile(v1.ReconcileRequest()))
    for repair in outcome.repairs:
        terminal.say(Console(), f"repaired: {repair}", "yellow")
    for problem in outcome.problems:
        terminal.say(Console(), f"problem: {problem}", "red")
