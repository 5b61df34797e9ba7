"""What the .deb's scripts call. It leaves alone an installation that runs from another environment."""

import sys

from agent.errors import SetupError
from agent.install import installer, manifest, systemctl, uninstaller


def main(event: str) -> int:
    try:
        last = manifest.load()
        if last.python != sys.executable:
            if event == "configure" and not last.python:
                print("No runtime was changed. `bayplan install --dry-run` shows what setting up would do.")
        elif event == "remove":
            uninstaller.uninstall(last.config, print)
        elif systemctl.is_running():
            installer.upgrade(print)
    except (SetupError, OSError) as error:
        print(f"bayplan: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
