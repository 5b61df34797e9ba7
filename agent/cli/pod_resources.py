"""`bayplan pod-resources`."""

from argparse import Namespace

import anyio

from agent.api import pod_resources
from agent.config_files import Source
from agent.daemon import systemd
from agent.errors import SetupError


def run(arguments: Namespace) -> None:
    try:
        listener = systemd.passed_sockets()["pod-resources"]
    except (SetupError, KeyError):
        raise SetupError("this command was given no socket; start bayplan-pod-resources.socket") from None
    anyio.run(pod_resources.serve, listener, Source(arguments.config).current())
