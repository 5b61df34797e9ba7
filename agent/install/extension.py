"""What an installation from the system extension needs besides. Its units stay in /etc, like any other's."""

import contextlib
import sys
from pathlib import Path

from agent.errors import SetupError
from agent.install import systemctl

# Not the folder of the .deb and the .rpm, whose files would show through.
ENV = Path("/usr/lib/bayplan/extension")
TRIED = "tried-build"  # in the run directory: the build that bayplan-extension.service has not taken over
MERGER = "systemd-sysext.service"


def is_in_use() -> bool:
    return Path(sys.prefix) == ENV


def build() -> str:
    return (ENV / "BUILD").read_text().strip()


def is_lost_at_boot() -> bool:
    return is_in_use() and systemctl.show(MERGER, "UnitFileState") == "disabled"


def merge_at_boot() -> None:
    systemctl.run("enable", "--no-reload", MERGER)
    # Otherwise it would start along with bayplan's units, and take their files away for a moment.
    with contextlib.suppress(SetupError):  # an older systemd refuses to merge a second time
        systemctl.run("start", MERGER)
