"""SELinux labels. On a host without SELinux, nothing here has any effect."""

import os
from pathlib import Path

_ENFORCE = "/sys/fs/selinux/enforce"
_ATTRIBUTE = "security.selinux"
_PROGRAM, _LIBRARY = b"system_u:object_r:bin_t:s0", b"system_u:object_r:lib_t:s0"


def is_on() -> bool:
    """Also if it is permissive, since it can begin to enforce at any time."""
    return os.path.exists(_ENFORCE)


def label_programs(folder: str | Path) -> None:
    """Labels a copied environment as it would be below /usr, since systemd may run nothing of /var/lib."""
    if not is_on():
        return
    top = Path(folder)
    for path in top, *top.rglob("*"):
        label = _PROGRAM if path.is_relative_to(top / "bin") else _LIBRARY
        os.setxattr(path, _ATTRIBUTE, label, follow_symlinks=False)
