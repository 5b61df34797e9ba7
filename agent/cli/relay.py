"""`bayplan relay`: becomes the relay, with systemd in charge of the agent.

At a restart a request may be waiting. So the unit runs this module itself, to avoid the command's imports.
"""

import os
import sys

from agent import affinity, files
from agent.hooks import launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

# The defaults of `policy.config.Paths`, which is too slow to import here. A test keeps them equal.
_NRI_SOCKET, _FOLDERS = "/var/run/nri/nri.sock", ("/run/bayplan", "/var/lib/bayplan")


def run(arguments: "Namespace") -> None:
    launch.exec_relay(*find_paths(arguments.config), None)


def find_paths(config: str) -> tuple[str, str, str]:
    """The NRI socket, and the run and state directories."""
    folder = os.path.join(os.path.dirname(config), "conf.d")
    names = [config, *(os.path.join(folder, name) for name in files.names(folder))]
    if not any("paths" in (files.read(name) or "").lower() for name in names):
        return _NRI_SOCKET, *files.installed(*_FOLDERS)
    from agent import config_files

    # A wrong configuration must not keep the relay down: containers would start unpinned.
    paths = config_files.find_paths(config)
    return paths.nri_socket, *files.installed(paths.run_dir, paths.state_dir)


if __name__ == "__main__":
    affinity.keep_off_pinned_cpus()
    if len(sys.argv) != 3 or sys.argv[1] != "--config":
        sys.exit("bayplan: the relay takes --config FILE and nothing else")
    launch.exec_relay(*find_paths(sys.argv[2]), None)
