import json
import sys

import pytest

from agent.cli import main
from tests.doctor import helpers
from tests.engine.conftest import (
    agent,  # noqa: F401
    cluster,  # noqa: F401
    host,  # noqa: F401
)


@pytest.fixture
def cri(host, cluster):  # noqa: F811
    (host.root / "dev/net").mkdir(parents=True)
    for name, real in {"fuse": "null", "net/tun": "zero", "kvm": "full", "odd[1]*": "random"}.items():
        (host.root / "dev" / name).symlink_to(f"/dev/{real}")
    with helpers.serving(helpers.Cri(cluster), host.root / "run/containerd/containerd.sock") as service:
        yield service


@pytest.fixture
def bayplan(host, monkeypatch, capsys):  # noqa: F811
    """Returns the exit status, and what was printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["bayplan", *map(str, words), "--config", str(host.config)])
        status = main.main()
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run
