"""`bayplan notify`."""

import os
import sys
from argparse import ArgumentParser, Namespace

from rich.console import Console

from agent.cli import client, terminal
from agent.errors import counted
from agent.gen.rpc.bayplan import v1

_WAIT_SECONDS = 20  # well within the client's patience. Asking again under the same id starts nothing.


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("notifier", metavar="NAME", help="as the pods declare it in notifiers.bayplan")
    parser.add_argument(
        "-l", "--selector", default="", help="of pods' labels, such as 'app=db,tier in (a,b)'"
    )
    parser.add_argument("-n", "--namespace", default="", help="default: any")
    parser.add_argument("-p", "--pod", default="", help="NAME, NAMESPACE/NAME or a uid")
    parser.add_argument("-c", "--container", default="", help="default: each that declares the notifier")
    parser.add_argument("--all", action="store_true", help="every pod on the node")
    parser.add_argument("--id", help="a request with this id runs at most once; default: a new one")
    parser.add_argument("--ignore-not-found", action="store_true", help="exit with 0 if nothing matches")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: Namespace) -> int:
    namespace, slash, pod = arguments.pod.rpartition("/")
    if slash and not (namespace and pod and arguments.namespace in ("", namespace)):
        return _misused("--pod takes NAME or NAMESPACE/NAME, in the namespace that --namespace gives")
    scope = v1.NotifyScope(
        arguments.selector.strip(), namespace or arguments.namespace, pod, arguments.container, arguments.all
    )
    if not (scope.selector or scope.namespace or scope.pod or scope.all):
        return _misused("choose pods with --selector, --namespace or --pod, or give --all")
    identifier = arguments.id
    if identifier is None:  # said at once, for whoever has to ask again after an interruption
        identifier = os.urandom(8).hex()
        print(f"request {identifier}", file=sys.stderr)
    request = v1.NotifyRequest(identifier, arguments.notifier, scope, _WAIT_SECONDS)

    def ask() -> v1.Notification:
        return client.call(arguments.config, lambda stub: v1.NotificationsStub(stub.channel).notify(request))

    first = last = ask()
    while not last.finished:
        last = ask()
    last.repeated = first.repeated
    if arguments.json:
        client.print_json(last)
    else:
        show(last, Console())
    if not last.results:
        return 0 if arguments.ignore_not_found and not last.expired else 3
    return 0 if all(map(succeeded, last.results)) else 3


def show(notification: v1.Notification, console: Console) -> None:
    if notification.repeated:
        terminal.say(
            console, f"request {notification.id} was made before, so nothing was run again", "yellow"
        )
    if not notification.results:
        terminal.say(console, why_empty(notification), "yellow")
        return
    rows = [
        terminal.Row((label(each), each.outcome, f"{each.seconds:.2f}", each.message), style(each))
        for each in notification.results
    ]
    terminal.table(console, ("CONTAINER", "OUTCOME", "SECONDS", "MESSAGE"), rows)
    for each in notification.results:
        for stream, text in ("stdout", each.stdout), ("stderr", each.stderr):
            for line in text.splitlines():
                terminal.say(console, f"{label(each)} {stream}: {line}")
        if each.truncated:
            terminal.say(console, f"note: {label(each)} wrote more; only the end is kept", "yellow")
    if notification.pods_skipped:
        skipped = counted(notification.pods_skipped, "matching pod")
        terminal.say(console, f"note: {skipped} had {_lacking(notification)}", "yellow")


def why_empty(notification: v1.Notification) -> str:
    if notification.expired:
        return "its results are unknown: they are no longer kept"
    if not notification.pods_matched:
        return "nothing matched: no such pod runs on this node"
    return f"nothing matched: {counted(notification.pods_matched, 'pod')} with {_lacking(notification)}"


def succeeded(result: v1.NotifierResult) -> bool:
    return result.outcome == "succeeded"


def style(result: v1.NotifierResult) -> str:
    return "" if succeeded(result) or result.outcome == "pending" else "red"


def label(result: v1.NotifierResult) -> str:
    return f"{result.namespace}/{result.pod}/{result.container}"


def _lacking(notification: v1.Notification) -> str:
    return f"no running container that declares {notification.notifier}"


def _misused(remedy: str) -> int:
    print(f"bayplan: {remedy}", file=sys.stderr)
    return 2
