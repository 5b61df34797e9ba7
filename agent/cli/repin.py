"""`bayplan repin`."""

from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import terminal
from agent.errors import SetupError
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "container", nargs="?", metavar="CONTAINER", help="POD, NAMESPACE/POD[/CONTAINER] or an id"
    )
    which.add_argument("--all", action="store_true", help="every container that needs it")


def run(arguments: Namespace) -> None:
    if arguments.container == "":  # a script's unset variable must not move them all
        raise SetupError("the container's name is empty; name one, or use --all")
    request = v1.RepinRequest(arguments.container or "")
    reply = client.call(arguments.config, lambda stub: v1.OperationsStub(stub.channel).repin(request))
    console = terminal.console()
    for line in reply.changes or ["Nothing was moved, since none is pinned on reserved CPUs."]:
        terminal.say(console, line)
