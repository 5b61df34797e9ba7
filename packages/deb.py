"""The .deb."""

import hashlib
import os
import re
from pathlib import Path

from packages import tools
from packages.contents import CURRENT, DESCRIPTION, SCRIPTS, SUMMARY, Contents
from packages.target import GLIBC

_CONTROL = """Package: bayplan
Version: {version}
Architecture: {architecture}
Maintainer: {maintainer}
Installed-Size: {size}
Depends: libc6 (>= {glibc})
Section: admin
Priority: optional
Description: {description}
"""


def sortable(version: str) -> str:
    """To dpkg and rpm, only a tilde sorts a pre-release before its release."""
    return re.sub(r"\.?(a|b|rc|dev)(?=\d)", r"~\1", version).replace("~dev", "~~dev")


def build(contents: Contents, scratch: Path, folder: Path) -> Path:
    root, version = scratch / "root", sortable(contents.version)
    contents.lay_out(root, CURRENT)
    _add_control(root, version, contents.architecture.debian)
    deb = folder / f"bayplan_{version}_{contents.architecture.debian}.deb"
    # Debian's dpkg reads zstd only from bookworm on.
    compression = "-Znone" if contents.quick else "-Zxz"
    tools.run(tools.require("dpkg-deb", "dpkg"), "--root-owner-group", compression, "--build", root, deb)
    return deb


def _add_control(root: Path, version: str, architecture: str) -> None:
    files = tools.files(root)
    sums = (f"{hashlib.md5(it.read_bytes()).hexdigest()}  {it.relative_to(root)}\n" for it in files)
    tools.write(root / "DEBIAN/md5sums", "".join(sums))
    name, address = os.environ.get("DEBFULLNAME", "bayplan"), os.environ.get("DEBEMAIL", "root@localhost")
    control = _CONTROL.format(
        version=version,
        architecture=architecture,
        maintainer=f"{name} <{address}>",
        size=sum(-(-path.stat().st_size // 1024) for path in files),
        glibc="{}.{}".format(*GLIBC),
        description="\n ".join([SUMMARY, *DESCRIPTION]),
    )
    tools.write(root / "DEBIAN/control", control)
    for script in "preinst", "postinst", "prerm", "postrm":
        tools.write(root / "DEBIAN" / script, (SCRIPTS / script).read_text(), 0o755)
