"""The two files through which the agent has systemd run the publisher."""

import os

from agent.policy.config import Paths


def due(paths: Paths) -> str:
    """Something has changed. bayplan-publish.path watches its folder, and the publisher removes it."""
    return os.path.join(paths.run_dir, "publish", "due")


def enabled(paths: Paths) -> str:
    """The condition of bayplan-publish.timer. It outlives a reboot, after which the agent may not start."""
    return os.path.join(paths.state_dir, "publishing")
