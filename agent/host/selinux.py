"""SELinux labels. On a host without SELinux, nothing here has any effect.

A new file gets the type of its folder, so a folder has to be labelled only once.
`python -m agent.host.selinux FOLDER` labels one for containers.
"""

import os
import sys

from agent import files

PROGRAM, LIBRARY = "system_u:object_r:bin_t:s0", "system_u:object_r:lib_t:s0"
# With no categories, so that every container may read it. Each sees only what is mounted into it.
FOR_CONTAINERS = "system_u:object_r:container_file_t:s0"
_ENFORCE = "/sys/fs/selinux/enforce"
_ATTRIBUTE = "security.selinux"


def is_on() -> bool:
    """Also if it is permissive, since it can begin to enforce at any time."""
    return os.path.exists(_ENFORCE)


def label(folder: str | os.PathLike[str], context: str) -> None:
    """Labels the folder and all in it. Raises OSError, as when the policy has no such type."""
    if is_on():
        _label(os.fspath(folder), context.encode())


def label_programs(folder: str | os.PathLike[str]) -> None:
    """Labels a copied environment as it would be below /usr, since systemd may run nothing of /var/lib."""
    label(folder, LIBRARY)
    label(os.path.join(folder, "bin"), PROGRAM)


def has_label(path: str, context: str) -> bool:
    try:
        return os.getxattr(path, _ATTRIBUTE).rstrip(b"\0") == context.encode()
    except OSError:
        return False


def _label(path: str, context: bytes) -> None:
    """A folder comes last, so its label shows that all in it has one."""
    for name in () if os.path.islink(path) else files.names(path):
        _label(f"{path}/{name}", context)
    os.setxattr(path, _ATTRIBUTE, context, follow_symlinks=False)


if __name__ == "__main__":
    label(sys.argv[1], FOR_CONTAINERS)
