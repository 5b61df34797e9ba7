"""systemd, by its command."""

import subprocess

from agent.errors import SetupError


def run(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout


def show(unit: str, name: str) -> str:
    return run("show", "--value", "--property", name, unit).strip()


def is_active(unit: str) -> bool:
    return show(unit, "ActiveState") == "active"
