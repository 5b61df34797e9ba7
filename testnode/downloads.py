"""The parts that come from Debian, conda-forge and PyPI."""

import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from packages import conda
from packages.target import WITHOUT_WHEEL, native
from packages.tools import BuildError
from testnode import host
from testnode.cache import cached
from testnode.flavours import System

GUEST_PACKAGES = [
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "crun",
    "dbus",
    "iproute2",
    "kmod",
    "linux-image-cloud-amd64",  # has NVMe and ext4 built in, so it boots with no initrd
    "make",
    "openssh-server",
    "procps",
    "python3-venv",
    "runc",
    "systemd",
    "systemd-sysv",
    "tiny-initramfs",  # the cheapest way to meet the kernel package's dependency
    "udev",
]
# A tree that is interrupted is built anew, and nobody reads the guest's manuals.
DPKG_OPTIONS = [
    "force-unsafe-io",
    *(f"path-exclude=/usr/share/{each}/*" for each in ("doc", "locale", "man")),
]
CONDA_PACKAGES = [
    "etcd>=3.4",
    "kubernetes-client=1.34",
    "kubernetes-helm=4",
    "kubernetes-node=1.34",
    "kubernetes-server=1.34",
]
CONDA_PROGRAMS = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "kubelet",
]


def _debian(name: str, suite: str, options: list[str], packages: list[str], mirror: str | None) -> Path:
    def fill(folder: Path) -> None:
        host.run(
            "mmdebstrap",
            *options,
            f"--include={','.join(packages)}",
            *(f"--aptopt={option}" for option in host.apt_options()),
            suite,
            folder / "root",
            *([mirror] if mirror else []),
        )

    return cached(name, (suite, options, packages), fill) / "root"


def qemu(mirror: str | None) -> Path:
    # With 16 emulated CPUs, bookworm's QEMU 7.2 crashes the guest. In trixie's 10.0, a CPU that sets its
    # timer while another sizes a PCI BAR can reach the wrong device: the timer dies, or QEMU aborts.
    backports = [
        """--setup-hook=sed -i '1{p;s/ trixie / trixie-backports /}' "$1/etc/apt/sources.list\"""",
        '--aptopt=APT::Default-Release "trixie-backports"',
    ]
    return _debian("qemu", "trixie", ["--variant=extract", *backports], ["qemu-system-x86"], mirror)


def debian(system: System, mirror: str | None) -> Path:
    options = ["--variant=apt", *(f"--dpkgopt={option}" for option in DPKG_OPTIONS)]
    return _debian(system.suite, system.suite, options, [*GUEST_PACKAGES, *system.packages], mirror)


def without_python(suite: str) -> Path:
    """A root with only Debian's essential packages and a static busybox."""
    return _debian(f"bare-{suite}", suite, ["--variant=essential"], ["busybox-static"], host.debian_mirror())


def promtool(mirror: str | None) -> list[str]:
    """The command. The package is only unpacked, so nothing is installed or started on this machine."""
    return host.foreign(
        _debian("promtool", "trixie", ["--variant=extract"], ["promtool"], mirror), "usr/bin/promtool"
    )


def runsc(system: System) -> Path:
    """Return gVisor's program, which is in no image, since few tests need it."""
    name, mirror = f"runsc-{system.suite}", host.debian_mirror()
    return _debian(name, system.suite, ["--variant=extract"], ["runsc"], mirror) / "usr/bin/runsc"


def kubernetes() -> Path:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            prefix = Path(scratch, "prefix")
            try:
                conda.create(prefix, native(), *CONDA_PACKAGES)
            except BuildError as error:
                raise host.NodeError(str(error)) from None
            for program in CONDA_PROGRAMS:
                shutil.copy(prefix / "bin" / program, folder)

    return cached("kubernetes", (CONDA_PACKAGES, CONDA_PROGRAMS), fill)


def requirements(tree: Path = host.CHECKOUT) -> list[str]:
    """Return what building and running bayplan needs."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())
    return sorted(project["build-system"]["requires"] + project["project"]["dependencies"])


def wheels(system: System, tree: Path = host.CHECKOUT) -> Path:
    platforms = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 42))]
    arguments = [
        "--only-binary=:all:",
        f"--python-version={system.python}",
        *(f"--platform={platform}" for platform in platforms),
        *requirements(tree),
    ]

    def fill(folder: Path) -> None:
        pip = [sys.executable, "-m", "pip"]
        for requirement in requirements(tree):
            if requirement.startswith(WITHOUT_WHEEL):
                host.run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, requirement)
        host.run(*pip, "download", "--dest", folder, "--find-links", folder, *arguments)

    return cached(f"wheels-{system.suite}", arguments, fill)
