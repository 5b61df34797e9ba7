"""`bayplan-hook`. It imports only modules in C, until it has something to do."""

import posix

from agent.errors import Refusal
from agent.hooks import bypass
from agent.hooks.oci import client
from agent.hooks.protocol import OciStep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_RLIMIT_LOCKS = 10  # the only limit that Python has no name for
_UNLIMITED = 1 << 63  # Python takes limits as signed numbers


def main(arguments: list[str]) -> "NoReturn":
    run_dir, state_dir, *words = arguments
    stage = " ".join(words)
    with open(0, "rb", closefd=False) as file:
        state = file.read()
    try:
        if bypass.is_on(run_dir, state_dir):
            client.record_missed(run_dir, "" if stage == "poststop" else _id_and_bundle(state))
        elif stage in ("createRuntime", "prestart"):
            _create(run_dir, state_dir, state)
        elif stage == "poststop":
            client.ask(run_dir, OciStep.POSTSTOP_HOOK, client.SHORT_TIMEOUT, state=state)
        else:
            raise Refusal(f"there is no hook for the stage {stage!r}; use createRuntime or poststop")
    except client.Unreachable:
        pass  # the agent finds by itself what has ended
    except Refusal as refusal:
        posix.write(2, f"{client.error_line(refusal)}\n".encode(errors="replace"))
        posix._exit(1)
    posix._exit(0)


def _id_and_bundle(state: bytes) -> str:
    import json

    try:
        return "{id} {bundle}".format_map(json.loads(state))
    except (ValueError, LookupError, TypeError):
        return ""


def _create(run_dir: str, state_dir: str, state: bytes) -> None:
    try:
        answer = client.ask(run_dir, OciStep.CREATE_HOOK, client.TIMEOUT, state=state)
    except client.Unreachable as why:
        from agent.hooks.oci.offline import Offline

        answer = Offline(run_dir, state_dir, "", str(why)).hook(state)
    # These need privileges that the agent's unit does not have.
    try:
        for kind, limit in answer.get("rlimits", {}).items():
            _set_rlimit(answer["pid"], kind, limit)
        for node in answer.get("nodes", ()):
            _make_node(f"/proc/{answer['pid']}/root{answer['rootfs']}", *node)
    except OSError as error:
        reason = f"cannot set its rlimits and devices from a hook: {error}"
        raise Refusal(f"{reason}; use bayplan-runtime (`bayplan install --door wrapper`)") from None


def _set_rlimit(pid: int, kind: str, limit: tuple[int, int]) -> None:
    import resource

    soft, hard = (resource.RLIM_INFINITY if value >= _UNLIMITED else value for value in limit)
    resource.prlimit(pid, getattr(resource, f"RLIMIT_{kind.upper()}", _RLIMIT_LOCKS), (soft, hard))


def _make_node(
    root: str, path: str, kind: str, major: int, minor: int, mode: int, uid: int, gid: int
) -> None:
    """The image and the pod's volumes are untrusted, so no symbolic link is followed below the root."""
    import contextlib
    import stat

    *folders, name = path.strip("/").split("/")
    parent = posix.open(root, posix.O_PATH | posix.O_DIRECTORY)
    posix.umask(0)
    for folder in folders:
        with contextlib.suppress(FileExistsError):
            posix.mkdir(folder, 0o755, dir_fd=parent)
        parent = posix.open(folder, posix.O_PATH | posix.O_DIRECTORY | posix.O_NOFOLLOW, dir_fd=parent)
    number = posix.makedev(major, minor)
    kind_bits = stat.S_IFBLK if kind == "b" else stat.S_IFCHR
    try:
        posix.mknod(name, kind_bits | mode, number, dir_fd=parent)
        posix.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)
    except FileExistsError:
        if posix.stat(name, dir_fd=parent, follow_symlinks=False).st_rdev != number:
            raise
