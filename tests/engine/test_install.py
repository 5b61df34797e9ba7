import re
import tomllib

import pytest

from agent.cli import relay
from agent.errors import SetupError
from agent.install import containerd_text, templates
from agent.policy.config import Paths
from agent.policy.config_files import Source

NRI = "io.containerd.nri.v1.nri"


@pytest.mark.parametrize(
    "text",
    [
        "# mine\nversion = 2\n",
        'version = 2 # mine\n[plugins]\n  [plugins."io.containerd.grpc.v1.cri"]\n    a = 1\n[debug]\nb = 2',
        f"version = 3\n[plugins.'{NRI}'] # mine\n  disable = true\n  socket_path = '/x'\n",
        f'version = 2\r\n# mine\r\n[plugins."{NRI}"]\r\nplugin_request_timeout = "9s"\r\n',
    ],
)
def test_nri_is_turned_on_and_all_else_stays(text):
    edited, expected = containerd_text.enable_nri(text), tomllib.loads(text)
    expected.setdefault("plugins", {}).setdefault(NRI, {})["disable"] = False
    assert tomllib.loads(edited) == expected
    assert "# mine" in edited
    expected["plugins"][NRI]["disable"] = True
    assert tomllib.loads(containerd_text.restore_nri(edited)) == expected


def test_nri_that_the_operator_turned_on_stays_on():
    text = f'version = 2\n[plugins."{NRI}"]\ndisable = false # mine\n'
    assert containerd_text.restore_nri(text) == text


def test_units_are_filled_in():
    units = templates.units("/etc/b.toml", Paths(run_dir="/run/b"))
    assert "ListenStream=/run/b/bayplan.sock\n" in units["bayplan.socket"]
    assert "--config /etc/b.toml\n" in units["bayplan-relay.service"]
    assert "StateDirectory=bayplan\n" in units["bayplan.service"]
    assert not re.findall("@[A-Z_]+@", "".join(units.values()))
    with pytest.raises(SetupError, match="without spaces"):
        templates.units("/etc/my config.toml", Paths())


def test_agent_and_relay_keep_to_the_folders_that_were_installed(host, monkeypatch):
    units = templates.units(str(host.config), Paths(run_dir="/run/old", state_dir="/var/old"))
    (line,) = {re.search("Environment=(BAYPLAN.*)", units[f"bayplan{u}.service"])[1] for u in ("", "-relay")}
    for word in line.split():
        monkeypatch.setenv(*word.split("="))
    for config in host.config, host.folder / "empty/config.toml":
        assert relay.find_paths(str(config))[1:] == ("/run/old", "/var/old")
    paths = Source(str(host.config)).current().paths
    assert (paths.run_dir, paths.state_dir) == ("/run/old", "/var/old")
