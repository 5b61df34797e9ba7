"""`bayplan publish`."""

import contextlib
import socket
from argparse import ArgumentParser, Namespace
from functools import partial

from agent.errors import SetupError
from agent.policy.config_files import Source


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: cluster.kubeconfig")
    parser.add_argument(
        "--withdraw", action="store_true", help="remove the topology object, the condition and the taint"
    )


def run(arguments: Namespace) -> None:
    from agent.cluster import kube, objects, publisher

    config = Source(arguments.config).current()
    if not (kubeconfig := arguments.kubeconfig or config.cluster.kubeconfig):
        raise SetupError("this node publishes nothing; set cluster.kubeconfig")
    name = config.cluster.node_name or socket.gethostname().strip().lower()
    with contextlib.closing(kube.Api(kubeconfig)) as api:
        work = publisher.Publisher(config, objects.Objects(api, name), partial(print, flush=True))
        if arguments.withdraw:
            work.withdraw()
        else:
            work.run()
