"""The guest's disk. Whatever can be done here is, since the guest may run 40 times slower."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from testnode import busybox, cgroups, credentials, downloads, host
from testnode.cache import cached
from testnode.flavours import TRIXIE, System

OVERLAYS = Path(__file__).with_name("guest")
VENVS = {"make": "/opt/bayplan", "wheel": "/opt/from-wheel", "git": "/opt/from-git"}
ENABLED = ["kubelet.service", "steady.slice", "testnode-image.service", "testnode-network.service"]
MASKED = [
    "apt-daily-upgrade.timer",
    "apt-daily.timer",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "e2scrub_reap.service",
    "fstrim.timer",
    "getty.target",
    "ldconfig.service",
    "netavark-dhcp-proxy.service",
    "netavark-dhcp-proxy.socket",
    "netavark-firewalld-reload.service",
    "podman-auto-update.service",
    "podman-auto-update.timer",
    "podman-clean-transient.service",
    "podman-restart.service",
    "podman.service",
    "podman.socket",
    "proc-sys-fs-binfmt_misc.automount",
    "sshd-keygen.service",
    "systemd-binfmt.service",
    "systemd-hwdb-update.service",
    "systemd-journal-catalog-update.service",
    "systemd-logind.service",
    "systemd-pstore.service",
    "systemd-sysusers.service",
    "systemd-tmpfiles-clean.timer",
    "systemd-udev-trigger.service",
]
# pip reads this option's value as that of "build-isolation", so false turns isolation off.
VENV_PIP_CONF = "[global]\nno-build-isolation = false\n"


@dataclass(frozen=True)
class Parts:
    """The cached folders from which a node is started."""

    qemu: Path
    debian: Path
    kubernetes: Path
    wheels: Path
    image: Path


def build(*systems: System) -> list[Parts]:
    """Build the systems side by side: one alone leaves a core idle for most of the time."""
    if reason := host.unsupported():
        raise host.NodeError(reason)
    host.install_packages()
    mirror = host.debian_mirror()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda system: _build(system, mirror), systems))


def _build(system: System, mirror: str | None) -> Parts:
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(downloads.qemu, mirror),
            pool.submit(downloads.debian, system, mirror),
            pool.submit(downloads.debian, TRIXIE, mirror),
            pool.submit(downloads.kubernetes),
            pool.submit(downloads.wheels, system),
        ]
    qemu, debian, trixie, kubernetes, wheels = (job.result() for job in jobs)
    sources = [Path(__file__), Path(busybox.__file__), Path(credentials.__file__)]
    sources += sorted(path for overlay in _overlays(system) for path in overlay.rglob("*") if path.is_file())
    files = [(str(path.relative_to(OVERLAYS.parent)), path.read_bytes()) for path in sources]
    inputs = [debian.parent.name, trixie.parent.name, kubernetes.name, wheels.name]
    image = cached(
        f"image-{system.suite}",
        (system, cgroups.configure(system.driver), files, inputs),
        lambda folder: _assemble(folder, system, debian, trixie, kubernetes, wheels),
    )
    return Parts(qemu, debian, kubernetes, wheels, image)


def _overlays(system: System) -> list[Path]:
    return [OVERLAYS / "common", OVERLAYS / system.suite]


def _assemble(
    folder: Path, system: System, debian: Path, trixie: Path, kubernetes: Path, wheels: Path
) -> None:
    root = folder / "root"
    host.run("cp", "-a", "--reflink=auto", debian, root)
    for overlay in _overlays(system):
        host.run("cp", "-r", "--no-preserve=mode", f"{overlay}/.", root, umask=0o022)
    for script in (root / "usr/local/bin").iterdir():
        script.chmod(0o755)
    for program in system.borrowed:
        host.run("install", "-D", trixie / "usr/bin" / program, root / "opt/trixie" / program)
    shutil.copy(kubernetes / "kubelet", root / "usr/local/bin")
    shutil.copytree(wheels, root / "opt/wheelhouse")
    busybox.write_archive(debian / "usr/bin/busybox", root / "opt/busybox.tar")
    _add_credentials(folder, root)
    _configure_systemd(root, system)
    _inside(root, "sh", "-ec", cgroups.configure(system.driver))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda how: _make_venv(root, VENVS[how]), system.installs))
    shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "vmlinuz")
    host.run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", root, folder / "disk", "8G")
    shutil.rmtree(root)


def _inside(root: Path, *command: str) -> None:
    # The host's pip and Python settings name paths that the guest lacks.
    clean = ["env", "-i", "PATH=/usr/sbin:/usr/bin", "HOME=/root"]
    host.run("chroot", root, *clean, *command, umask=0o022)


def _add_credentials(folder: Path, root: Path) -> None:
    credentials.generate(folder)
    (root / "root/.ssh").mkdir(exist_ok=True, mode=0o700)
    shutil.copy(folder / "ssh.pub", root / "root/.ssh/authorized_keys")
    target = root / "etc/kubernetes"
    target.mkdir()
    for name in ("tls.crt", "tls.key"):
        shutil.copy(folder / name, target)
    server = f"https://{credentials.API_IN_GUEST}:443"
    (target / "kubelet.conf").write_text(credentials.kubeconfig(server, Path("/etc/kubernetes")))


def _configure_systemd(root: Path, system: System) -> None:
    (root / "etc/resolv.conf").write_text("")
    (root / "etc/machine-id").write_text(f"{uuid.uuid4().hex}\n")
    _inside(root, "systemctl", "enable", *ENABLED)
    for unit in system.disabled:
        _inside(root, "systemctl", "disable", unit)
    _inside(root, "systemctl", "mask", *MASKED)
    # None has work to do here, and they would all run again at each daemon-reload.
    generators = root / "etc/systemd/system-generators"
    generators.mkdir(exist_ok=True)
    for generator in (root / "usr/lib/systemd/system-generators").iterdir():
        (generators / generator.name).symlink_to("/dev/null")


def _make_venv(root: Path, venv: str) -> None:
    _inside(root, "python3", "-m", "venv", venv)
    _inside(root, f"{venv}/bin/pip", "install", *downloads.requirements())
    (root / venv.lstrip("/") / "pip.conf").write_text(VENV_PIP_CONF)
