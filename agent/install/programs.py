"""bayplan-hook and the wrappers: their names, what each wraps, and their texts."""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from agent.errors import SetupError
from agent.hooks import launch
from agent.install.edits import Edit
from agent.policy.config import Paths

FOLDER = Path("/usr/local/bin")
# Where systemd's services find programs, which need not be where the installing shell does.
SEARCH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HOOK, WRAPPER = "bayplan-hook", "bayplan-runtime"

_SCRIPTS = Path(__file__).with_name("scripts")
_HEAD = b"#!/bin/sh\n# Wraps: "
_UNINSTALL_NOTE = "# Left by `bayplan uninstall` for containers that name it. Delete it once they are gone.\n"


class Programs:
    """Collects the wrappers that configurations need. Installing removes none: containers name them."""

    def __init__(self, paths: Paths, python: str = sys.executable, root: str = launch.ROOT) -> None:
        self._paths, self._python, self._root = paths, python, root
        self.hook, self.default = str(FOLDER / HOOK), str(FOLDER / WRAPPER)
        runc, crun = _find("runc"), _find("crun")
        self._wraps = {str(it): real for it in FOLDER.glob(f"{WRAPPER}-*-*") if (real := _wrapped(str(it)))}
        self._wraps[f"{self.default}-runc"] = runc or "/usr/bin/runc"
        self._wraps[f"{self.default}-crun"] = crun or "/usr/bin/crun"
        self._wraps[self.default] = runc or crun or "/usr/bin/runc"

    def unwrap(self, binary: str) -> str:
        """The runtime behind a wrapper. Anything else is returned as it is."""
        if binary.startswith(WRAPPER):
            binary = str(FOLDER / binary)
        real = _wrapped(binary) or self._wraps.get(binary, binary)
        if _wrapped(real) or os.path.basename(real).startswith(WRAPPER):
            raise SetupError(f"cannot tell which runtime {binary} stands for; name the real one in its place")
        return real

    def wrap(self, binary: str) -> str | None:
        """The wrapper for a runtime's path or name. None if there is no such runtime."""
        real = self.unwrap(binary)
        found = shutil.which(real) if os.path.isabs(real) else _find(real)
        if found is None:
            return None
        # crun acts on the name that it is called by, so a link by another name is another runtime.
        name = os.path.basename(found)
        wrapper = f"{self.default}-{name}"
        usual = self._wraps.get(wrapper, "")
        if not (os.path.exists(usual) and os.path.samefile(usual, found)):
            wrapper += "-" + hashlib.sha256(os.fsencode(found)).hexdigest()[:8]
            self._wraps[wrapper] = found
        return wrapper

    def edits(self) -> list[Edit]:
        texts = {self.hook: self._fill("hook.sh", "hook")}
        for wrapper, real in self._wraps.items():
            if _wrapped(real):
                raise SetupError(f"{real} is bayplan's wrapper, which would call itself; restore the runtime")
            texts[wrapper] = self._fill("runtime.sh", "wrapper", real)
        return [Edit(Path(path), text, 0o755) for path, text in texts.items()]

    def removals(self, is_named: Callable[[str], bool]) -> list[Edit]:
        """Removes the programs. Those that are still named somewhere stay, and only pass calls on."""
        texts = {self.hook: f"#!/bin/sh\n{_UNINSTALL_NOTE}exit 0\n"}
        for wrapper in map(str, sorted(FOLDER.glob(f"{WRAPPER}*"))):
            if real := _wrapped(wrapper):
                header = f"{_HEAD.decode()}{json.dumps(real)}\n{_UNINSTALL_NOTE}"
                texts[wrapper] = f'{header}exec {shlex.quote(real)} "$@"\n'
        present = {path: text for path, text in texts.items() if os.path.exists(path)}
        return [Edit(Path(path), text if is_named(path) else None, 0o755) for path, text in present.items()]

    def _fill(self, script: str, client: str, runtime: str = "") -> str:
        command = launch.isolated_command(f"agent.hooks.oci.{client}", self._python, self._root)
        values = {
            "WRAPS": json.dumps(runtime),
            "RUNTIME": shlex.quote(runtime),
            "PYTHON": shlex.quote(self._python),
            "MODULE": shlex.quote(f"{self._root}/agent/hooks/oci/{client}.py"),
            "RUN_DIR": shlex.quote(self._paths.run_dir),
            "CLIENT": shlex.join([*command, self._paths.run_dir, self._paths.state_dir]),
        }
        return re.sub("@([A-Z_]+)@", lambda found: values[found[1]], (_SCRIPTS / script).read_text())


def _find(name: str) -> str | None:
    """Skips a wrapper that someone has linked or copied to the runtime's name."""
    found = (shutil.which(name, path=folder) for folder in SEARCH.split(":"))
    return next((path for path in found if path and not _wrapped(path)), None)


def _wrapped(path: str) -> str | None:
    """The runtime that the file wraps. None if it is not a wrapper."""
    try:
        with open(path, "rb") as file:
            return str(json.loads(file.readline())) if file.read(len(_HEAD)) == _HEAD else None
    except (OSError, ValueError):
        return None
