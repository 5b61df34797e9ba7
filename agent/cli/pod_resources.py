"""`bayplan pod-resources`."""

from argparse import Namespace

import anyio

from agent.api import pod_resources
from agent.daemon import activation
from agent.errors import SetupError
from agent.policy.config_files import Source


def run(arguments: Namespace) -> None:
    try:
        listener = activation.passed_sockets()["pod-resources"]
    except (SetupError, KeyError):
        raise SetupError("this command was given no socket; start bayplan-pod-resources.socket") from None
    anyio.run(pod_resources.serve, listener, Source(arguments.config).current())
