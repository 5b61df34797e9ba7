"""`bayplan kubelet-state`."""

import json
from argparse import ArgumentParser, Namespace

from agent.api import client
from agent.cli import terminal
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--strict-cpu-reservation", action="store_true", help="for a kubelet that will run with that option"
    )
    parser.add_argument("--json", action="store_true", help="changes nothing, since the state is JSON")


def run(arguments: Namespace) -> None:
    request = v1.GetKubeletStateRequest(arguments.strict_cpu_reservation)
    state = client.call(
        arguments.config, lambda stub: v1.OperationsStub(stub.channel).get_kubelet_state(request)
    )
    terminal.print_json(json.loads(state.cpu_manager_state), one_line=True)
