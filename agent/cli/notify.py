"""`bayplan notify`."""

import os
import sys
from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import outcomes, terminal
from agent.gen.rpc.bayplan import v1

_WAIT_SECONDS = 20  # well below the client's timeout. Asking again under the same id starts nothing.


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
        return _usage_error("--pod takes NAME or NAMESPACE/NAME, in the namespace that --namespace gives")
    scope = v1.NotifyScope(
        arguments.selector.strip(), namespace or arguments.namespace, pod, arguments.container, arguments.all
    )
    if not (scope.selector or scope.namespace or scope.pod or scope.all):
        return _usage_error("choose pods with --selector, --namespace or --pod, or give --all")
    identifier = arguments.id
    if identifier is None:  # printed first, so that the user can ask again after an interruption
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
        terminal.print_json(client.as_json(last))
    else:
        outcomes.show(last, terminal.console())
    if not last.results:
        return 0 if arguments.ignore_not_found and not last.expired else 3
    return 0 if all(map(outcomes.succeeded, last.results)) else 3


def _usage_error(remedy: str) -> int:
    print(f"bayplan: {remedy}", file=sys.stderr)
    return 2
