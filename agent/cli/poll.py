"""`bayplan poll`."""

from argparse import Namespace
from functools import partial

from agent.config_files import Source


def run(arguments: Namespace) -> None:
    config = Source(arguments.config).current()
    if not config.cluster.polls:  # no error: the timer runs until the agent has read the change
        print("this node does not poll; set cluster.kubeconfig and cluster.notifications")
        return
    from agent.cluster import poller

    poller.poll(config, partial(print, flush=True))
