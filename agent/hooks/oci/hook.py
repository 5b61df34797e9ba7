"""`bayplan-hook`. It imports only what is written in C, until it has something to do."""

import posix

from agent.errors import Refusal
from agent.hooks import bypass
from agent.hooks.oci import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main(arguments: list[str]) -> "NoReturn":
    run_dir, state_dir, stage = *arguments[:2], " ".join(arguments[2:])
    with open(0, "rb", closefd=False) as file:
        state = file.read()
    try:
        if bypass.is_on(run_dir, state_dir):
            client.note_missed(run_dir, "" if stage == "poststop" else _id_and_bundle(state))
        elif stage in ("createRuntime", "prestart"):
            _create(run_dir, state_dir, state)
        elif stage == "poststop":
            client.ask(run_dir, "poststop", client.SHORT_PATIENCE, state=state)
        else:
            raise Refusal(f"there is no hook for the stage {stage!r}; use createRuntime or poststop")
    except client.Unreachable:
        pass  # the agent finds by itself what has ended
    except Refusal as refusal:
        posix.write(2, f"{client.shown(refusal)}\n".encode(errors="replace"))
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
        duties = client.ask(run_dir, "hook", client.PATIENCE, state=state)
    except client.Unreachable as why:
        from agent.hooks.oci.offline import Offline

        duties = Offline(run_dir, state_dir, "", str(why)).hook(state)
    # These take more than the agent's unit allows it.
    try:
        for kind, limit in duties.get("rlimits", {}).items():
            import resource

            soft, hard = (resource.RLIM_INFINITY if end >= 1 << 63 else end for end in limit)
            # Python has no name for the limit on locks.
            resource.prlimit(duties["pid"], getattr(resource, f"RLIMIT_{kind.upper()}", 10), (soft, hard))
        for node in duties.get("nodes", ()):
            _make_node(f"/proc/{duties['pid']}/root{duties['rootfs']}", *node)
    except OSError as error:
        why_not = f"cannot set its rlimits and devices from a hook: {error}"
        raise Refusal(f"{why_not}; use bayplan-runtime (`bayplan install --door wrapper`)") from None


def _make_node(
    root: str, path: str, kind: str, major: int, minor: int, mode: int, uid: int, gid: int
) -> None:
    """The image and the pod's volumes are untrusted, so no symbolic link is followed below the root."""
    import contextlib
    import stat

    *folders, name = path.strip("/").split("/")
    at = posix.open(root, posix.O_PATH | posix.O_DIRECTORY)
    posix.umask(0)
    for folder in folders:
        with contextlib.suppress(FileExistsError):
            posix.mkdir(folder, 0o755, dir_fd=at)
        at = posix.open(folder, posix.O_PATH | posix.O_DIRECTORY | posix.O_NOFOLLOW, dir_fd=at)
    number, kind_bits = posix.makedev(major, minor), stat.S_IFBLK if kind == "b" else stat.S_IFCHR
    try:
        posix.mknod(name, kind_bits | mode, number, dir_fd=at)
        posix.chown(name, uid, gid, dir_fd=at, follow_symlinks=False)
    except FileExistsError:
        if posix.stat(name, dir_fd=at, follow_symlinks=False).st_rdev != number:
            raise
