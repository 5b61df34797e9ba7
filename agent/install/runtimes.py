"""Finding the running container runtime, and asking it about itself."""

import itertools
import re
import shlex
import subprocess
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agent import files
from agent.errors import SetupError
from agent.install import systemctl
from agent.install.edits import Edit

CONTAINERD, CRIO = "containerd.service", "crio.service"

Table = dict[str, Any]


class Setup(NamedTuple):
    """What a runtime needs."""

    with_restart: Sequence[Edit] = ()
    without_restart: Sequence[Edit] = ()
    serves: bool = False  # some handler of it will call the wrapper or the hooks, if those are chosen
    exemption: str = ""  # if bayplan will be required, the annotation that exempts a pod
    advice: Sequence[str] = ()  # what the operator has to do, where the configuration is generated
    marks: Mapping[str, list[str]] = {}  # by file, the words that show that its edits are still there


def running() -> str | None:
    """CRI-O if both run, for then containerd is Docker's."""
    return next((unit for unit in (CRIO, CONTAINERD) if systemctl.is_active(unit)), None)


def command(unit: str) -> list[str]:
    found = re.search(r"path=(\S+) ; argv\[\]=(.*?) ;", systemctl.show(unit, "ExecStart"))
    if found is None:
        raise SetupError(f"cannot tell what {unit} runs; give it an ExecStart that names the runtime")
    if "$" in found[2]:  # as on Flatcar. Only the process shows what systemd has made of a variable.
        words = files.read(f"/proc/{systemctl.show(unit, 'MainPID')}/cmdline")
        if words is None:
            raise SetupError(f"{unit} has a variable in its ExecStart, and does not run; start it first")
        return [found[1], *words.split("\0")[1:]]
    return [found[1], *shlex.split(found[2])[1:]]


def option(command: list[str], *names: str) -> str | None:
    """The value of an option, written as `--name value` or `--name=value`."""
    words = [part for word in command for part in word.split("=", 1)]
    return next((value for name, value in itertools.pairwise(words) if name in names), None)


def output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(
            f"`{' '.join(command)}` failed: {done.stderr.strip()}; correct the runtime's configuration"
        )
    return done.stdout


def dump(*command: str) -> Table:
    return parse(output(*command), f"what `{' '.join(command)}` prints")


def load(path: Path) -> Table:
    return parse(path.read_text(errors="replace"), str(path)) if path.is_file() else {}


def below(table: Table, *keys: str) -> Table:
    """The table at these keys, or an empty one."""
    for key in keys:
        table = table.get(key, {})
    return table


def parse(text: str, origin: str) -> Table:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise SetupError(f"{origin} is not TOML: {error}; correct the runtime's configuration") from None
