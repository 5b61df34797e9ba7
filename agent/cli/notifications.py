"""`bayplan notifications`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator

from agent.api import client
from agent.cli import outcomes, terminal
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", default="", help="show this one, with its output")
    parser.add_argument("--last", type=_number, default=20, metavar="N", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: Namespace) -> None:
    request = v1.ListNotificationsRequest(arguments.id, arguments.last)
    found = client.call(
        arguments.config, lambda stub: v1.NotificationsStub(stub.channel).list_notifications(request)
    )
    if arguments.json:
        terminal.print_json(client.as_json(found))
    elif not found.notifications:
        terminal.say(terminal.console(), "no notifier has been run")
    elif arguments.id:
        outcomes.show(found.notifications[0], terminal.console())
    else:
        titles = "TIME", "ID", "NOTIFIER", "CONTAINER", "OUTCOME", "MESSAGE"
        terminal.table(
            terminal.console(), titles, (row for each in found.notifications for row in _rows(each))
        )


def _rows(notification: v1.Notification) -> Iterator[terminal.Row]:
    when = terminal.moment(notification.time)
    head = when, notification.id, notification.notifier
    if not notification.results:
        yield terminal.Row((*head, "-", "-", outcomes.why_empty(notification)))
    for each in notification.results:
        yield terminal.Row((*head, outcomes.label(each), each.outcome, each.message), outcomes.style(each))


def _number(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 1000):
        raise ArgumentTypeError("give a whole number from 1 to 1000")
    return int(text)
