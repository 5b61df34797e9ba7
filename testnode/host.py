"""What the test node needs from the machine that it runs on."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent
PACKAGES = {
    "git": "git",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "openssl": "openssl",
    "setpriv": "util-linux",
    "ssh": "openssh-client",
}
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


class NodeError(RuntimeError):
    """The node could not be built or started, or a command on it failed."""


def unsupported() -> str | None:
    """Say why this machine cannot run the node, if it cannot."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "the test node needs Linux on x86-64"
    if not shutil.which("apt-get"):
        return "the test node needs a machine with apt, such as Debian or Ubuntu"
    if os.geteuid() != 0:
        return "the test node needs root, to build its image in a chroot"
    return None


def say(message: str) -> None:
    print(f"testnode: {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, **options: Any) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise NodeError(f"{shlex.join(words)} exited with {done.returncode}:\n{output}")
    return str(done.stdout)


def run_watched(
    command: list[str], check: Callable[[], None], timeout: float, input: bytes = b""
) -> subprocess.CompletedProcess[str] | None:
    """Run a command that needs the guest, and return None if it times out.

    `check` raises if the guest is lost. Without it, a command would hang, or its empty output would mislead.
    """
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryFile() as stdin:
        stdin.write(input)
        stdin.seek(0)
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=stdin, stdout=pipe, stderr=pipe, errors="replace") as child:
            try:
                while (output := _output_within(child, 1)) is None:
                    check()
                    if time.monotonic() > deadline:
                        return None
            finally:
                child.kill()
    if child.returncode:
        time.sleep(0.2)  # QEMU's sockets close just before it is seen to have ended
    check()
    return subprocess.CompletedProcess(command, child.returncode, *output)


def _output_within(child: subprocess.Popen[str], seconds: float) -> tuple[str, str] | None:
    try:
        return child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        return None


def install_packages() -> None:
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if not KEYRING.exists():
        missing.append("debian-archive-keyring")
    if missing:
        say(f"installing {', '.join(missing)}")
        quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        _update_lists()
        run("apt-get", "install", "-y", "--no-install-recommends", *missing, env=quiet)


def _update_lists() -> None:
    # An unrelated source that is down fails the update, and leaves Debian's lists usable.
    subprocess.run(["apt-get", "update"], capture_output=True, check=False)


def _listed_mirror() -> str | None:
    targets = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
    return next(iter(targets.split()), None)


def debian_mirror() -> str | None:
    """Return the mirror that apt uses here, or None for mmdebstrap's default, as on Ubuntu."""
    if mirror := os.environ.get("BAYPLAN_NODE_MIRROR") or _listed_mirror():
        return mirror
    _update_lists()
    return _listed_mirror()


def apt_options() -> list[str]:
    """Return the settings without which this machine's mirror may be unreachable or look expired."""
    keys = ["Check-Valid-Until", "Check-Date", "http::Proxy", "https::Proxy"]
    return run("apt-config", "dump", *(f"Acquire::{key}" for key in keys)).splitlines()


def foreign(root: Path, program: str) -> list[str]:
    """Return a command that runs a program of an unpacked Debian tree with that tree's libraries."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(root / program)]
