"""`bayplan publish`."""

import contextlib
import os
from argparse import ArgumentParser, Namespace
from functools import partial

from agent.config_files import Source
from agent.errors import SetupError


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: cluster.kubeconfig")
    parser.add_argument("--withdraw", action="store_true", help="remove what this node has published")


def run(arguments: Namespace) -> None:
    from agent.cluster import outcome

    config = Source(arguments.config).current()
    if not (kubeconfig := arguments.kubeconfig or config.cluster.kubeconfig):
        raise SetupError("this node publishes nothing; set cluster.kubeconfig")
    is_usual = kubeconfig == config.cluster.kubeconfig and not arguments.withdraw
    paths = config.paths
    with outcome.reporting(paths.run_dir, paths.state_dir) if is_usual else contextlib.nullcontext():
        from agent.cluster import publisher  # here, so that a failed import is reported too

        with publisher.connected(config, kubeconfig, partial(print, flush=True)) as work:
            if arguments.withdraw:
                work.withdraw()
            else:
                work.run(os.path.abspath(arguments.config) if is_usual else "")
