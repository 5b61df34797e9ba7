"""What the packages are built for, and where they put their files."""

import platform
from typing import NamedTuple

from packages.tools import BuildError

PYTHON = "3.13"
GLIBC = (2, 28)
HOME = "usr/lib/bayplan"
ENV = f"{HOME}/env"
INTERPRETER = "bin/python"  # below ENV, as are the next three
LIBRARY = f"lib/python{PYTHON}"
SITE = f"{LIBRARY}/site-packages"
LICENCES = "licenses"
# Pure Python, but published only as source. pip takes nothing but wheels for another platform or version.
WITHOUT_WHEEL = ("argparse-manpage",)


class Architecture(NamedTuple):
    """Its name in each tool."""

    kernel: str  # also in rpm and in wheels
    debian: str  # also in images
    systemd: str
    conda: str
    elf: str


ARCHITECTURES = {
    "amd64": Architecture("x86_64", "amd64", "x86-64", "linux-64", "EM_X86_64"),
    "arm64": Architecture("aarch64", "arm64", "arm64", "linux-aarch64", "EM_AARCH64"),
}


def native() -> Architecture:
    for architecture in ARCHITECTURES.values():
        if architecture.kernel == platform.machine():
            return architecture
    raise BuildError(f"cannot build on {platform.machine()}; use a machine with x86-64 or arm64")
