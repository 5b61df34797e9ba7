"""The systemd system extension. It has no units, since a boot chooses its units before the merge."""

from pathlib import Path

from agent.install import extension
from packages import tools
from packages.contents import Contents
from packages.target import ENV

# Without EXTENSION_RELOAD_MANAGER, since a reload of systemd can take containers' GPUs away.
_RELEASE = """ID=_any
ARCHITECTURE={architecture}
SYSEXT_SCOPE=system
SYSEXT_ID=bayplan
SYSEXT_VERSION_ID={version}
"""
# A merged folder has the extension's label, so those that the host has too must have their usual ones.
_LABELS = {
    "/.*": "usr_t",
    "/usr/lib(/.*)?": "lib_t",
    "/usr/share/man(/.*)?": "man_t",
    "/usr/(.*/)?bin(/.*)?": "bin_t",
}


def build(contents: Contents, scratch: Path, folder: Path) -> Path:
    root, env = scratch / "root", str(extension.ENV.relative_to("/"))
    contents.lay_out(root, env)
    (root / ENV).rename(root / env)
    release = _RELEASE.format(architecture=contents.architecture.systemd, version=contents.version)
    # systemd looks for the file that is named as the image is, so on a node that is bayplan.raw.
    tools.write(root / "usr/lib/extension-release.d/extension-release.bayplan", release)
    labels = (f"{pattern} system_u:object_r:{kind}:s0\n" for pattern, kind in _LABELS.items())
    tools.write(scratch / "labels", "".join(labels))
    image = folder / "bayplan.raw"
    image.unlink(missing_ok=True)
    options = ["--all-root", f"--file-contexts={scratch}/labels", "-zlz4" if contents.quick else "-zlz4hc"]
    tools.run(tools.require("mkfs.erofs", "erofs-utils"), *options, image, root)
    return image
