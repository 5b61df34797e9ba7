"""From inside the pod: copies the image's release to the host, runs a job with it, and cleans up."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from agent import files
from agent.errors import SetupError
from agent.install import installer, units
from agent.rollout.job import Job, Result

# Beside the releases: the installation from before the chart, and that from before an unfinished change.
ORIGINAL, PREVIOUS = "original.json", "previous.json"
UNIT = "bayplan-rollout.service"

_HOST = "/proc/1/root"  # the pod shares the host's processes
_WORK = "/run/bayplan-rollout"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_RELEASE = "release-"
_CURRENT = "current"  # a link, for an operator's own units
_LONGEST_JOB = "30min"
# In the host's root, since a pod does not see whether SELinux is on.
_LABEL = "import sys; from agent.host import selinux; selinux.label_programs(sys.prefix)"


def run_on_host(work: Job) -> Result:
    job_file, result_file = f"{_WORK}/job.json", f"{_WORK}/result.json"
    folder = Path(_HOST + work.folder)
    with _alone():
        try:
            python = f"{work.folder}/{_copy_release(folder)}/bin/python"
        except (SetupError, OSError) as error:
            result = Result(False, f"cannot copy the release to {work.folder}: {error}", as_before=True)
        else:
            files.replace(_HOST + job_file, json.dumps(work._asdict()))
            Path(_HOST + result_file).unlink(missing_ok=True)
            options = f"--unit={UNIT}", "--service-type=oneshot", f"--property=TimeoutStartSec={_LONGEST_JOB}"
            command = python, "-I", "-m", "agent.rollout.host", job_file, result_file
            done = _on_host("systemd-run", "--quiet", "--collect", *options, *command)
            if text := files.read(_HOST + result_file):
                result = Result(**json.loads(text))
            else:
                why = f"{python} has not finished: {' '.join(done.stderr.split())}"
                result = Result(False, f"{why}; see `journalctl -u {UNIT}` on the node")
        try:
            _tidy(folder)
        except OSError as error:  # the result stands, and the next job tries again
            print(f"cannot remove an unused release: {error}", file=sys.stderr)
    return result


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Waits for the node's other pods, and for a job whose pod has been deleted."""
    if not os.path.isdir(f"{_HOST}/run/systemd/system"):
        raise SetupError(
            "systemd does not run on this node; leave it out with nodeSelector or nodeExpressions"
        )
    os.makedirs(_HOST + _WORK, mode=0o700, exist_ok=True)
    with open(f"{_HOST}{_WORK}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while _on_host("systemctl", "is-active", UNIT).stdout.strip() in ("activating", "deactivating"):
            time.sleep(1)
        yield


def _on_host(*command: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        env={"PATH": _PATH},
        preexec_fn=lambda: os.chroot(_HOST),
        cwd=_HOST,
        capture_output=True,
        text=True,
        check=False,
    )


def _copy_release(folder: Path) -> str:
    """Returns its name. Each release has a folder of its own, so the running one stays whole."""
    name = _RELEASE + Path(sys.prefix, "BUILD").read_text().strip()
    folder.mkdir(mode=0o755, exist_ok=True)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise SetupError("it is mounted noexec; choose another hostFolder")
    if not (folder / name).exists():
        draft = folder / f"{name}.new"
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(sys.prefix, draft, symlinks=True, copy_function=shutil.copy)
        on_host = str(draft).removeprefix(_HOST)
        done = _on_host(f"{on_host}/bin/python", "-I", "-c", _LABEL)
        if done.returncode:
            raise SetupError(f"its Python fails there, which needs glibc 2.28: {done.stderr.strip()[-300:]}")
        # Units will name these files, so they have to outlast a loss of power.
        _on_host("sync", "--file-system", on_host)
        draft.rename(folder / name)
    return name


def _tidy(folder: Path) -> None:
    """Keeps the release that the agent's unit names, and one that an interrupted change may go back to."""
    installed = files.read(f"{_HOST}{installer.UNITS / units.AGENT}") or ""
    previous = files.read(str(folder / PREVIOUS)) or ""
    current, draft = folder / _CURRENT, folder / f"{_CURRENT}.new"
    for release in folder.glob(f"{_RELEASE}*"):
        if f"/{release.name}/" in installed:
            draft.unlink(missing_ok=True)
            draft.symlink_to(release.name)
            draft.replace(current)
        elif f"/{release.name}/" not in previous:
            shutil.rmtree(release)
    if not current.exists():
        current.unlink(missing_ok=True)
    if not files.names(str(folder)):
        with contextlib.suppress(FileNotFoundError):
            folder.rmdir()
        shutil.rmtree(_HOST + _WORK)
