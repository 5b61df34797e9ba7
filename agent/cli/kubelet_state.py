"""`bayplan kubelet-state`."""

from argparse import ArgumentParser, Namespace

from agent.cli import client
from agent.gen.rpc.bayplan import v1


def declare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--strict-cpu-reservation", action="store_true", help="for a kubelet that will run with that option"
    )


def run(arguments: Namespace) -> None:
    request = v1.GetKubeletStateRequest(arguments.strict_cpu_reservation)
    print(
        client.call(
            arguments.config, lambda stub: v1.OperationsStub(stub.channel).get_kubelet_state(request)
        ).cpu_manager_state
    )
