"""`bayplan release`."""

from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import terminal
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("container", metavar="CONTAINER", help="POD, NAMESPACE/POD[/CONTAINER] or an id")
    parser.add_argument("--force", action="store_true", help="if it runs, move it to the shared pool")


def run(arguments: Namespace) -> None:
    request = v1.ReleaseRequest(arguments.container, arguments.force)
    reply = client.call(arguments.config, lambda stub: v1.OperationsStub(stub.channel).release(request))
    console = terminal.console()
    for line in reply.changes:
        terminal.say(console, line)
