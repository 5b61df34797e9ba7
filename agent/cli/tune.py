"""`bayplan tune`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from agent.api import client
from agent.cli import terminal
from agent.gen.rpc.bayplan import v1
from agent.policy import tuning
from agent.policy.values import Parser


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("container", metavar="CONTAINER", help="POD, NAMESPACE/POD[/CONTAINER] or an id")
    parser.add_argument(
        "--governor", type=_checked_by(tuning.governor), metavar="NAME", help="such as performance"
    )
    parser.add_argument(
        "--frequency",
        type=_checked_by(tuning.frequency),
        metavar="RANGE",
        help="such as 2.4GHz-3GHz or 3GHz; with 2GHz- or -800MHz, the other end stays as it is",
    )
    parser.add_argument("--reset", action="store_true", help="go back to what its pod asked for")
    parser.add_argument("--json", action="store_true", help="print JSON instead of sentences")
    parser.set_defaults(wrong_usage=parser.error)
    # argparse would take -800MHz for an option, and has no public way to say that it is a value.
    parser._negative_number_matcher = re.compile("-[0-9]")


def _checked_by(parse: Parser) -> Callable[[str], str]:
    def checked(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise ArgumentTypeError(str(error)) from None
        return text

    return checked


def run(arguments: Namespace) -> None:
    governor, frequency = arguments.governor or "", arguments.frequency or ""
    if arguments.reset == bool(governor or frequency):
        arguments.wrong_usage("give --governor, --frequency or both, or else --reset alone")
    request = v1.TuneRequest(arguments.container, governor, frequency, arguments.reset)
    reply = client.call(arguments.config, lambda stub: v1.OperationsStub(stub.channel).tune(request))
    if arguments.json:
        terminal.print_json(client.as_json(reply))
        return
    console = terminal.console()
    terminal.say(console, reply.change)
    for setting in reply.container.settings if reply.container else ():
        if setting.name in ("governor", "frequency") and setting.actual not in ("", setting.granted):
            terminal.say(console, f"  the kernel has {setting.name}={setting.actual}")
