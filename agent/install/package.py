"""What the scripts of the .deb and the .rpm call, and the unit that follows the system extension."""

import re
import sys
from pathlib import Path

import agent
from agent.errors import SetupError
from agent.install import installer, manifest, systemctl, uninstaller


def main(event: str) -> int:
    try:
        last = manifest.load()
        if event == "remove":
            if last.python == sys.executable:
                uninstaller.uninstall(last.config, print)
        elif not last.python:
            print("No runtime was changed. `bayplan install --dry-run` shows what setting up would do.")
        elif last.python != sys.executable and not _is_older_venv(last.python):
            print(
                f"bayplan still runs from {last.python}. `/usr/bin/bayplan install` moves it to the package."
            )
        elif systemctl.is_running():
            installer.upgrade(print)
    except (SetupError, OSError) as error:
        print(f"bayplan: {error}", file=sys.stderr)
        return 1
    return 0


def _is_older_venv(python: str) -> bool:
    """As `make install` leaves one. Any other environment has something else that upgrades it."""
    prefix = Path(python).parent.parent
    theirs = _release(prefix, "lib/*/site-packages/") if (prefix / "pyvenv.cfg").exists() else []
    return bool(theirs) and theirs < _release(Path(agent.__file__).parents[1], "")


def _release(folder: Path, below: str) -> list[int]:
    """The numbers of the version that is installed there, if one is."""
    for record in folder.glob(f"{below}bayplan-*.dist-info"):
        if found := re.match(r"bayplan-(\d+(\.\d+)*)", record.name):
            return [int(number) for number in found[1].split(".")]
    return []


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
