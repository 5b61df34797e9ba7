"""The modules that units, scripts and strings name, where no rename tool sees them."""

import ast
import importlib
import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from agent.cli.main import COMMANDS
from tests.formats.fixtures import RELEASED

ROOT = Path(__file__).parents[2]
# Units and package scripts of release 0.1.0 run these with `python -m`, after an upgrade too.
PROGRAMS = {
    "agent",
    "agent.cli.relay",
    "agent.daemon",
    "agent.install.package",
    "agent.manual",
    "agent.plugins.counted",
}


def is_runnable(module):
    path = ROOT / module.replace(".", "/")
    if path.is_dir():
        return (path / "__main__.py").is_file()
    return 'if __name__ == "__main__":' in path.with_suffix(".py").read_text()


def test_the_programs_of_units_and_package_scripts_exist():
    files = [
        file
        for folder in ("systemd", "packages", "packages/scripts")
        for file in (ROOT / folder).iterdir()
        if file.is_file()
    ]
    named = {name for file in files for name in re.findall(r'-m"?,? "?(agent[\w.]*)', file.read_text())}
    assert named >= PROGRAMS
    assert [name for name in sorted(named) if not is_runnable(name)] == []


def test_the_command_and_its_subcommands_exist():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"bayplan": "agent.cli.main:main"}
    assert callable(importlib.import_module("agent.cli.main").main)
    for command in *COMMANDS, "version":
        assert callable(importlib.import_module(f"agent.cli.{command.replace('-', '_')}").run)


def test_the_plugin_kit_keeps_its_names():
    kit = importlib.import_module("agent.kit")
    assert {"Plugin", "Refuse", "Retry", "serve", "v1"} <= vars(kit).keys()
    assert kit.v1.__name__ == "agent.gen.rpc.bayplan.plugin.v1"


def test_every_module_that_a_string_names_exists():
    named = {
        node.value
        for file in (ROOT / "agent").rglob("*.py")
        if not file.is_relative_to(ROOT / "agent/gen")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and re.fullmatch(r"agent(\.\w+){2,}", str(node.value))
    }
    assert named
    assert [name for name in sorted(named) if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize(
    ("script", "arguments"),
    [("bayplan-hook", ["createRuntime"]), ("bayplan-runtime", ["create", "--bundle", "/bundle", "id-1"])],
)
def test_an_installed_script_reaches_its_client(script, arguments, tmp_path):
    """A script that does not find its module says nothing, and every container starts unpinned."""
    text = (RELEASED / "scripts" / script).read_text()
    for installed, here in {
        "/opt/bayplan/bin/python": sys.executable,
        "/opt/bayplan/lib": ROOT,
        "/var/lib/bayplan": tmp_path / "state",
        "/run/bayplan": tmp_path,
        "/usr/bin/runc": "/bin/true",
    }.items():
        text = text.replace(installed, str(here))
    (tmp_path / "bypass").touch()  # so the client needs no agent, and only notes the container
    state = b'{"id": "id-1", "bundle": "/bundle"}'
    subprocess.run(["sh", "-c", text, script, *arguments], input=state, check=True)
    assert (tmp_path / "oci-missed").read_text() == "id-1 /bundle\n"
