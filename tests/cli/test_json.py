"""What `--json` does alike in every command."""

import json
import os
import subprocess

import pytest

from tests.cli.helpers import BAYPLAN, ENVIRONMENT, bayplan, serving


def test_the_kubelets_state_is_the_same_with_the_option(host):
    with serving(host) as cluster:
        cluster.run("db", 2)
        plain = bayplan(host, "kubelet-state")
        assert bayplan(host, "kubelet-state", "--json") == plain
    assert json.loads(plain)["policyName"] == "static"


@pytest.mark.parametrize("command", ["bypass", "config check", "doctor", "history", "simulate"])
def test_a_closed_pipe_gets_no_traceback(host, command):
    pod = {"kind": "Pod", "metadata": {"name": "db"}, "spec": {"containers": [{"name": "main"}]}}
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [*BAYPLAN, *command.split(), "--json", "--config", host.config],
            input=json.dumps({"apiVersion": "v1", **pod}),
            stdout=pipe,
            stderr=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT,
        )
    assert (done.returncode, done.stderr) == (1, "")
