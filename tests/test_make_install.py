"""`make install` with stand-ins for pip, systemctl and bayplan. The node's tests have the real ones."""

import os
import shutil
import subprocess

import pytest

from testnode.host import CHECKOUT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

# Each notes its call, and whether a start of the agent would have to wait at that moment.
PROGRAM = """#!/bin/sh
if [ "$1" = show ]; then echo "ExecStart={ path=$INSTALLED/bin/python ; }"; exit; fi
before_start=$(sed -n 's/^ExecStartPre=flock/flock --nonblock/p' "$DROP_INS"/*.conf 2>/dev/null)
if $before_start; then agent=free; else agent=paused; fi
echo "${0##*/} $1: $agent" >>"$CALLS"
[ "${0##*/}" != "$FAILS" ]
"""
PAUSED_PIP = [
    "systemctl daemon-reload: paused",
    "systemctl stop: paused",
    "pip install: paused",
    "systemctl daemon-reload: free",
]


def make_install(folder, installed, fails=""):
    """Returns whether it succeeded, and the calls."""
    programs, calls = folder / "bin", folder / "calls"
    programs.mkdir()
    for name in "bayplan", "pip", "systemctl":
        (programs / name).write_text(PROGRAM)
        (programs / name).chmod(0o755)
    variables = {"PREFIX": folder, "DROP_INS": folder / "drop-ins"}
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "CALLS": calls}
    environment |= variables | {"INSTALLED": installed, "FAILS": fails}
    command = ["make", "install", *(f"{name}={value}" for name, value in variables.items())]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, check=False)
    return done.returncode == 0, calls.read_text().splitlines()


def test_no_agent_runs_or_starts_while_pip_replaces_its_modules(tmp_path):
    assert make_install(tmp_path, installed=tmp_path) == (True, [*PAUSED_PIP, "bayplan install: free"])


def test_the_agent_may_start_again_after_pip_has_failed(tmp_path):
    assert make_install(tmp_path, installed=tmp_path, fails="pip") == (False, PAUSED_PIP)


def test_an_agent_from_another_environment_is_left_running(tmp_path):
    calls = ["pip install: free", "bayplan install: free"]
    assert make_install(tmp_path, installed="/usr/lib/bayplan/current") == (True, calls)
