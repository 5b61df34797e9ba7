import json
import sys
from typing import NamedTuple

import pytest

from agent.cli.main import main
from tests.simulate.helpers import SMALL


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)

    @property
    def containers(self):
        return {f"{pod['name']}/{c['name']}": c for pod in self.report["pods"] for c in pod["containers"]}

    def column(self, field):
        return {label: container[field] for label, container in self.containers.items()}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bayplan", "simulate", *map(str, arguments)])
        try:
            status = main()
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def simulate(command, tmp_path):
    def run(*objects, config=None, machine=("--shape", SMALL), output=("--json",)):
        (tmp_path / "pods.json").write_text(json.dumps(objects))
        options = [*machine, *output]
        if config is not None:
            (tmp_path / "simulated.toml").write_text(config)
            options += ["--config", tmp_path / "simulated.toml"]
        return command(tmp_path / "pods.json", *options)

    return run
