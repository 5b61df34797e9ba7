"""What a command prints for people is in the locale's encoding."""

import json
from pathlib import Path

from agent import cli
from tests.cli.helpers import bayplan


def test_a_locale_without_utf8_gets_escapes(host):
    host.configure('cpu.pin = "é"')
    for words in ["doctor"], ["config", "check"]:
        assert "\\xe9" in bayplan(host, *words, check=False, LC_ALL="C").stdout
    host.configure()
    metadata = {"name": "db", "annotations": {"profile.bayplan": "é"}}
    pod = {"kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "main"}]}}
    (manifest := host.folder / "pod.json").write_text(json.dumps(pod))
    assert "\\xe9" in bayplan(host, "simulate", manifest, check=False, LC_ALL="C").stdout


def test_no_command_makes_a_console_of_its_own():
    makers = [file.name for file in Path(cli.__file__).parent.glob("*.py") if "Console(" in file.read_text()]
    assert makers == ["terminal.py"]
