import re

import pytest

from agent.cli import relay
from agent.config_files import Source
from agent.errors import SetupError
from agent.install import templates
from agent.policy.config import Paths
from tests.fakes.host import Host


def test_units_are_filled_in():
    units = templates.units("/etc/b.toml", Paths(run_dir="/run/b"))
    assert "ListenStream=/run/b/bayplan.sock\n" in units["bayplan.socket"]
    assert "--config /etc/b.toml\n" in units["bayplan-relay.service"]
    assert "StateDirectory=bayplan\n" in units["bayplan.service"]
    assert not re.findall("@[A-Z_]+@", "".join(units.values()))
    with pytest.raises(SetupError, match="without spaces"):
        templates.units("/etc/my config.toml", Paths())


def test_agent_and_relay_keep_to_the_folders_that_were_installed(tmp_path, monkeypatch):
    host, old = Host(tmp_path), ("/run/old", f"{tmp_path}/old")
    units = templates.units(str(host.config), Paths(run_dir=old[0], state_dir=old[1]))
    (line,) = {re.search("Environment=(BAYPLAN.*)", units[f"bayplan{u}.service"])[1] for u in ("", "-relay")}
    for word in line.split():
        monkeypatch.setenv(*word.split("="))
    for config in host.config, host.folder / "empty/config.toml":
        assert relay.find_paths(str(config))[1:] == old
    for text in "", "a typo, which leaves the last good configuration in force":
        host.configure(text)
        source = Source(str(host.config))
        source.remember()
        assert (source.current().paths.run_dir, source.current().paths.state_dir) == old


def test_only_root_may_use_any_socket():
    sockets = [text for name, text in templates.units("/c.toml", Paths()).items() if name.endswith(".socket")]
    assert len(sockets) >= 4
    for text in sockets:
        assert re.findall("(?m)^Socket(?:Mode|User|Group)=.*", text) == ["SocketMode=0600"]
