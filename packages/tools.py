"""Running the programs that a build needs, and writing its files."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


class BuildError(Exception):
    """The message says what happened and what to do."""


def say(message: str) -> None:
    print(f"packages: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path | None = None) -> None:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise BuildError(f"{shlex.join(words)[:400]} exited with {done.returncode}:\n{output}")


def require(program: str, debian_package: str) -> str:
    """Returns the program, after installing it if it is missing."""
    if not shutil.which(program):
        if os.geteuid() or not shutil.which("apt-get"):
            raise BuildError(f"there is no {program} here; install it (in Debian: {debian_package})")
        say(f"installing {debian_package}")
        # An unrelated source that is down fails the update, and leaves Debian's lists usable.
        subprocess.run(["apt-get", "update"], capture_output=True, check=False)
        quiet = "env", "DEBIAN_FRONTEND=noninteractive"
        run(*quiet, "apt-get", "install", "-y", "--no-install-recommends", debian_package)
    return program


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def copy(source: Path, target: Path) -> None:
    """Copies a file, or merges a folder into another. The owner, the times and the umask leave no trace."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir(exist_ok=True)
        for child in source.iterdir():
            copy(child, target / child.name)
    else:
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)


def files(folder: Path) -> list[Path]:
    """The regular files below the folder, in order."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
