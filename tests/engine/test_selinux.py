"""Without SELinux the kernel stores a label like any attribute. It checks none, and no file inherits one."""

import os

import pytest

from agent.host import selinux
from tests.fakes.machines import put

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or selinux.is_on(), reason="needs root, and no real policy")


@pytest.fixture
def turn_on(monkeypatch):
    return lambda: monkeypatch.setattr(selinux, "_ENFORCE", __file__)


def types(folder):
    """By path below the folder."""
    paths = (it for it in (folder, *folder.rglob("*")) if os.listxattr(it, follow_symlinks=False))
    labels = {it: os.getxattr(it, "security.selinux", follow_symlinks=False) for it in paths}
    return {str(it.relative_to(folder)): label.decode().split(":")[2] for it, label in labels.items()}


def test_placement_files_from_before_are_labelled_and_no_later_creation_labels_any(
    host, cluster, agent, turn_on, monkeypatch
):
    folder = host.run / "containers"
    cluster.run("old", 2)
    assert types(folder) == {}
    old = [".", *(str(it.relative_to(folder)) for it in folder.rglob("*"))]
    turn_on()
    agent.restart_agent()
    cluster.run("new", 2)
    assert types(folder) == dict.fromkeys(old, "container_file_t") and len(old) == 3
    monkeypatch.setattr(os, "setxattr", lambda *_, **__: pytest.fail("labelled again"))
    agent.restart_agent()
    cluster.run("later", 2)


def test_a_policy_without_the_type_keeps_no_container_from_starting(
    cluster, agent, turn_on, monkeypatch, caplog
):
    def refuse(*_, **__):
        raise OSError(22, "Invalid argument")

    turn_on()
    monkeypatch.setattr(os, "setxattr", refuse)
    agent.restart_agent()
    assert cluster.adjustments[cluster.run("db", 2).id].mounts
    assert "install container-selinux" in caplog.text


def test_a_copied_environment_is_labelled_and_no_link_is_followed(tmp_path, turn_on):
    for name in "env/bin/python", "env/lib/a.so", "outside/file":
        put(tmp_path, name, "")
    (tmp_path / "env/link").symlink_to(tmp_path / "outside")
    selinux.label_programs(tmp_path / "env")
    assert types(tmp_path) == {}
    turn_on()
    selinux.label_programs(tmp_path / "env")
    programs, others = ("env/bin", "env/bin/python"), ("env", "env/lib", "env/lib/a.so", "env/link")
    assert types(tmp_path) == dict.fromkeys(programs, "bin_t") | dict.fromkeys(others, "lib_t")
