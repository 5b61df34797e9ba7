"""Getting bayplan into the guest, from the working tree or from an earlier release."""

import functools
import io
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from testnode import cache, downloads, host
from testnode.flavours import TRIXIE, System
from testnode.image import VENVS, Parts
from testnode.ssh import Ssh

TIMEOUT = 900
RELEASES = {"0.1.0": "9bdbd4c97d579151001f3c1f40f3b8592fe33bc5"}  # their commits
# The version stays the same from one run to the next, and pip would keep the older files.
PIP_INSTALL = "pip install --force-reinstall --no-deps"


def _git(folder: Path, *arguments: str) -> str:
    # Under sudo the checkout belongs to another user, and git would refuse it without this.
    environment = {"PATH": os.environ["PATH"], "SUDO_UID": str(folder.stat().st_uid)}
    return host.run("git", "-C", folder, *arguments, env=environment)


def _copy_working_tree(target: Path) -> Path:
    names = _git(host.CHECKOUT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in names.split("\0"):
        if (host.CHECKOUT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(host.CHECKOUT / name, target / name)
    return target


def _run_in_copy(ssh: Ssh, folder: Path, script: str) -> str:
    """Run a script in the guest, in a copy of `folder` that is gone afterwards."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in folder.iterdir():
            archive.add(path, path.name)
    prepare = """copy=$(mktemp -d); trap 'rm -rf "$copy"' EXIT; cd "$copy"; tar -x --no-same-owner"""
    return ssh.run(f"{prepare}\n{script}", True, TIMEOUT, buffer.getvalue())


def _build_wheel(wheels: Path, tree: Path, folder: Path) -> None:
    offline = ["--no-deps", "--no-index", "--find-links", str(wheels)]
    host.run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", folder, tree)


def _build_release(debian: Path, wheels: Path, tree: Path, folder: Path) -> None:
    """Put a release's wheel and .deb in the folder. A chroot of the guest's system runs at full speed."""
    with tempfile.TemporaryDirectory(dir=cache.directory()) as scratch:
        root = Path(scratch, "root")
        host.run("cp", "-al", debian, root)  # nothing below writes to a file that exists
        inside = shutil.copytree(tree, root / "tmp/tree")
        _build_wheel(wheels, inside, inside / "dist")
        shutil.copytree(wheels, root / "tmp/wheels")
        script = """
            cd /tmp/tree; python3 -m venv .venv
            PIP_NO_INDEX=1 PIP_FIND_LINKS=/tmp/wheels .venv/bin/python deb/build.py dist/*.whl dist
        """
        host.run("chroot", root, "env", "-i", "PATH=/usr/sbin:/usr/bin", "HOME=/tmp", "sh", "-ec", script)
        shutil.copytree(inside / "dist", folder, dirs_exist_ok=True)


def package_base() -> Path:
    """The interpreter and the dependencies of the packages."""
    sources = ("base", "conda", "elf", "image", "target", "tools")
    recipe = [
        downloads.requirements(),
        *((host.CHECKOUT / f"packages/{it}.py").read_text() for it in sources),
    ]

    def fill(folder: Path) -> None:
        host.run(sys.executable, "-m", "packages.base", folder, cwd=host.CHECKOUT)

    return cache.cached("package-base", recipe, fill)


@functools.cache
def _packages_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="bayplan-packages-")


def build_package(kind: str, version: str | None = None) -> Path:
    """The working tree, with its own version or with this one. The file lasts as long as this process."""
    folder = tempfile.mkdtemp(dir=_packages_folder().name)
    with tempfile.TemporaryDirectory() as scratch:
        tree = _copy_working_tree(Path(scratch, "tree"))
        if version:
            project = tree / "pyproject.toml"
            project.write_text(re.sub(r'(?m)^version = ".*"', f'version = "{version}"', project.read_text()))
        _build_wheel(downloads.wheels(TRIXIE), tree, tree / "dist")
        options = "--quick", "--format", kind, "--base", package_base()
        command = sys.executable, "-m", "packages", *tree.glob("dist/*.whl"), folder, *options
        return Path(host.run(*command, cwd=tree).strip())


def build_image(version: str | None = None) -> Path:
    """The archive of `localhost/bayplan:VERSION`."""
    return build_package("image", version)


def build_release(system: System, parts: Parts, version: str) -> Path:
    """Return the folder with a release's wheel and .deb, made by its own scripts and requirements."""
    commit = RELEASES[version]

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive, tree = Path(scratch, "tree.tar"), Path(scratch, "tree")
            try:
                _git(host.CHECKOUT, "archive", "--prefix=tree/", f"--output={archive}", commit)
            except host.NodeError as error:
                raise host.NodeError(f"{error}{version} needs a clone with the whole history") from None
            host.run("tar", "-xf", archive, "--no-same-owner", "-C", scratch)
            _build_release(parts.debian, downloads.wheels(system, tree), tree, folder)

    return cache.cached(f"release-{version}-{system.suite}", (commit, parts.debian.parent.name), fill)


def install(ssh: Ssh, system: System, parts: Parts, how: str) -> str:
    if how not in system.installs:
        raise host.NodeError(f"cannot install by {how!r} on {system.suite}: use {', '.join(system.installs)}")
    programs = f"{VENVS[how]}/bin"
    with tempfile.TemporaryDirectory() as scratch:
        tree = _copy_working_tree(Path(scratch, "tree"))
        if how == "make":
            return _run_in_copy(ssh, tree, "make install")
        sent = Path(scratch, "sent")
        if how == "wheel":
            _build_wheel(parts.wheels, tree, sent)
            source = "./*.whl"
        else:
            _git(tree, "init")
            _git(tree, "add", "--all")
            _git(tree, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Snapshot")
            _git(tree, "clone", "--bare", "--no-local", ".", str(sent / "bayplan.git"))
            source = '"git+file://$PWD/bayplan.git"'
        output = _run_in_copy(ssh, sent, f"{programs}/{PIP_INSTALL} {source}")
    return output + ssh.run(f"{programs}/bayplan install", True, TIMEOUT, None)


def install_by_copy(ssh: Ssh, system: System, parts: Parts) -> None:
    """To the same end as `make install`, without the minute that pip takes in the guest."""
    push(ssh, system, parts)
    programs = f"{VENVS['make']}/bin"
    script = f"#!{programs}/python\nfrom agent.cli.main import main\nraise SystemExit(main())\n"
    command = f"{programs}/bayplan"
    ssh.run(f"cat >{command}; chmod +x {command}; {command} install --door nri", True, TIMEOUT, script)


def push(ssh: Ssh, system: System, parts: Parts) -> None:
    """Replace the package that `make install` left, without pip, and restart nothing."""
    packages = f"{VENVS['make']}/lib/python{system.python}/site-packages"
    with tempfile.TemporaryDirectory() as scratch:
        tree, sent = _copy_working_tree(Path(scratch, "tree")), Path(scratch, "sent")
        shutil.copytree(tree / "agent", sent / "agent")
        shutil.copytree(tree / "systemd", sent / "agent/install/units", dirs_exist_ok=True)
        # The guest's own interpreter, run on the host, writes the guest's bytecode at full speed.
        python = host.foreign(parts.debian, f"usr/bin/python{system.python}")
        environment = {"PYTHONHOME": str(parts.debian / "usr")}
        host.run(*python, "-m", "compileall", "-q", "-s", sent, "-p", packages, sent, env=environment)
        _run_in_copy(ssh, sent, f"rm -rf {packages}/agent; mv agent {packages}/")
