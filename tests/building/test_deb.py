"""The package's scripts, run by the real dpkg on a folder. The node's tests have the real package."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest

from packages import deb, target
from tests.fakes.machines import put

pytestmark = pytest.mark.skipif(not shutil.which("dpkg"), reason="needs dpkg")
MODULE = "lib/python3.1{}/site-packages/agent/__init__.py"


def test_an_upgrade_leaves_the_old_version_whole_until_the_new_one_is(tmp_path):
    root, home = tmp_path / "root", tmp_path / "root/usr/lib/bayplan"
    (root / "var/lib/dpkg/updates").mkdir(parents=True)
    (root / "var/lib/dpkg/status").touch()

    def dpkg(*arguments):
        options = "--force-script-chrootless,not-root,depends,bad-path", f"--log={tmp_path}/log"
        subprocess.run(["dpkg", f"--root={root}", *options, *arguments], check=True)

    def package(version):
        for name in "common", f"only-{version}":
            put(tmp_path / version / target.ENV, name, version)
        put(tmp_path / version / target.ENV, MODULE.format(version), version)
        deb._add_control(tmp_path / version, version, "all")
        (tmp_path / version / "DEBIAN").chmod(0o755)
        subprocess.run(["dpkg-deb", "--build", tmp_path / version], check=True)
        return f"{tmp_path / version}.deb"

    def in_use():
        return {file.name: file.read_text().strip() for file in Path(home, "current").glob("*o*")}

    dpkg("--install", package("1"))
    for unfinished in "2", "3":
        dpkg("--unpack", package(unfinished))
        assert in_use() == {"common": "1", "only-1": "1"}
    dpkg("--configure", "bayplan")
    assert in_use() == {"common": "3", "only-3": "3"}
    assert not (home / "previous").exists()
    # The wrapper of the first version still names that version's Python.
    assert (home / "current" / MODULE.format(1)).read_text().strip() == "3"

    put(root, "etc/bayplan/config.toml", "")
    dpkg("--remove", "bayplan")
    assert not home.exists() and (root / "etc/bayplan").exists()
    dpkg("--purge", "bayplan")
    assert not (root / "etc/bayplan").exists()


def test_dpkg_sorts_versions_as_python_does():
    versions = [deb.sortable(it) for it in ("1.0.dev1", "1.0a1", "1.0rc1", "1.0", "1.0.1")]
    for lower, higher in itertools.pairwise(versions):
        subprocess.run(["dpkg", "--compare-versions", lower, "lt", higher], check=True)
