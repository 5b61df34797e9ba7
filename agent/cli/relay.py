"""`bayplan relay`: becomes the relay, with systemd in charge of the agent."""

from argparse import Namespace

from agent.hooks.nri import launch
from agent.policy import config_files


def run(arguments: Namespace) -> None:
    # A wrong configuration must not keep the relay down: containers would start unpinned.
    paths = config_files.find_paths(arguments.config)
    launch.exec_relay(paths.nri_socket, paths.run_dir, paths.state_dir, None)
