"""`bayplan serve`: becomes the relay, which starts the agent as its child on demand."""

import os
import sys
from argparse import Namespace

from agent.config_files import Source
from agent.hooks import launch
from agent.topology import sysfs


def run(arguments: Namespace) -> None:
    config = os.path.abspath(arguments.config)
    # Report now what would keep the agent from starting, and not only at the first container.
    source = Source(config)
    paths = source.paths
    sysfs.online(paths.host_root)
    source.remember()
    agent = [sys.executable, "-P", "-m", "agent.daemon", "--config", config]
    launch.exec_relay(paths.nri_socket, paths.run_dir, paths.state_dir, agent)
