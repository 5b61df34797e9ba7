"""The real packages, in roots that have no Python. Nothing is mounted there, not even /proc."""

import json
import re
import shutil
import subprocess
import tarfile

import pytest

from packages import tools
from packages.target import ENV, HOME, LICENCES, SITE
from testnode import cache, downloads, host, product
from testnode.pods import container, pod

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(bool(host.unsupported()), reason="needs root on x86-64 with apt, for a chroot"),
]

LOAD_ALL = """
import importlib, pathlib, socket, sys
for folder in map(pathlib.Path, sys.path[-2:]):
    for file in folder.rglob("*.so"):
        importlib.import_module(str(file.relative_to(folder)).partition(".")[0].replace("/", "."))
print(socket.gethostbyname("somewhere"))
"""


def inside(root, *command):
    return host.run("chroot", root, *command, env={"PATH": "/usr/sbin:/usr/bin:/bin"})


def check_simulation(root):
    (root / "pod.json").write_text(json.dumps(pod("db", container("main", 4))))
    said = inside(root, "bayplan", "simulate", "--shape", "2 sockets, 8 cores, SMT", "/pod.json")
    assert re.search(r"default/db +Guaranteed +main +4 +exclusive +0-1,16-17 ", said)


def names(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def deb():
    return product.build_package("deb")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Its layers, unpacked."""
    root = tmp_path_factory.mktemp("image")
    with tarfile.open(product.build_image()) as archive:

        def blob(descriptor):
            return archive.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}")

        (entry,) = json.load(archive.extractfile("index.json"))["manifests"]
        for layer in json.load(blob(entry))["layers"]:
            subprocess.run(["tar", "-x", "-C", root], input=blob(layer).read(), check=True)
    return root


@pytest.mark.parametrize("suite", ["bookworm", "trixie"])
def test_the_deb_installs_and_simulates(tmp_path, deb, suite):
    host.install_packages()
    host.run("cp", "-a", downloads.without_python(suite), root := tmp_path / "root")
    assert not list(root.glob("usr/bin/python*"))
    shutil.copy(deb, root / "new.deb")
    assert "No runtime was changed" in inside(root, "dpkg", "--force-unsafe-io", "-i", "/new.deb")
    check_simulation(root)
    assert inside(root, "dpkg", "--verify", "bayplan") == ""
    inside(root, "dpkg", "--purge", "bayplan")
    assert not list(root.glob("usr/**/*bayplan*"))


def test_the_rpm_installs_simulates_and_upgrades_on_glibc_2_28(tmp_path):
    host.install_packages()
    root = shutil.copytree(product.package_base() / "glibc", tmp_path / "root", symlinks=True)
    assert "version 2.28" in inside(root, "/lib64/libc.so.6")
    tools.copy(downloads.without_python("trixie") / "usr/bin/busybox", root / "bin/busybox")
    inside(root, "/bin/busybox", "--install", "/bin")
    # No rpm has supplied this root's glibc and shell.
    rpm = tools.require("rpm", "rpm"), f"--root={root}", "--nodeps"
    for version in "1.0rc1", "1.0":
        host.run(*rpm, "--upgrade", product.build_package("rpm", version))
        assert inside(root, "bayplan", "--version") == f"bayplan {version}\n"
        assert sorted(it.name for it in (root / HOME).iterdir()) == ["current", "env"]
        check_simulation(root)
    assert host.run(*rpm, "--verify", "bayplan") == ""
    host.run(*rpm, "--erase", "bayplan")
    assert not list(root.glob("usr/**/*bayplan*"))


def test_the_image_loads_each_of_its_libraries_and_looks_up_names(image):
    (image / "etc/hosts").write_text("192.0.2.7 somewhere\n")
    assert inside(image, f"/{ENV}/bin/python", "-I", "-c", LOAD_ALL) == "192.0.2.7\n"
    check_simulation(image)


def test_a_copy_of_the_environment_runs_anywhere_and_stays_as_it_is(image, tmp_path):
    copy = shutil.copytree(image / ENV, tmp_path / "a copy", symlinks=True, copy_function=shutil.copy)
    (tmp_path / "link").symlink_to(copy / "bin/bayplan")
    written = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    assert host.run(copy / "bin/python", "-I", "-c", "import sys; print(sys.prefix)") == f"{copy}\n"
    assert "--door" in host.run(tmp_path / "link", "install", "--help")
    assert {path: path.stat().st_mtime_ns for path in copy.rglob("*")} == written


def test_nothing_names_this_machine_and_all_has_a_licence(image):
    private = [bytes(host.CHECKOUT) + b"/", bytes(cache.directory())]
    assert [path for path in tools.files(image) if any(it in path.read_bytes() for it in private)] == []
    assert {"python", "openssl", "libstdcxx"} <= {it.name for it in (image / ENV / LICENCES).iterdir()}
    for record in (image / ENV / SITE).glob("*.dist-info"):
        texts = [it for it in names(record) if it.name.upper().startswith(("LICEN", "COPYING"))]
        assert texts or record.name.startswith("bayplan-") or "\nLicense" in (record / "METADATA").read_text()
