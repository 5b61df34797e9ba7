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
from agent.host import selinux
from agent.install import edits
from agent.install.edits import Edit
from agent.policy.config import Paths

FOLDER = Path("/usr/local/bin")
# For a read-only /usr. It is not in the state folder, which may be deleted while containers name a program.
SPARE = Path("/var/lib/bayplan-bin")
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
        # The spare folder stays in use if /usr becomes writable, since moving would restart the runtime.
        self.folder = SPARE if edits.is_read_only(FOLDER) or (SPARE / HOOK).exists() else FOLDER
        self.hook, self.default = str(self.folder / HOOK), str(self.folder / WRAPPER)
        runc, crun = _find("runc"), _find("crun")
        others = (path for folder in (FOLDER, SPARE) for path in folder.glob(f"{WRAPPER}-*-*"))
        self._wraps = {it.name: real for it in others if (real := _wrapped(str(it)))}
        self._wraps[f"{WRAPPER}-runc"] = runc or "/usr/bin/runc"
        self._wraps[f"{WRAPPER}-crun"] = crun or "/usr/bin/crun"
        self._wraps[WRAPPER] = runc or crun or "/usr/bin/runc"

    def is_default(self, binary: str) -> bool:
        return Path(binary) in (FOLDER / WRAPPER, SPARE / WRAPPER)

    def unwrap(self, binary: str) -> str:
        """The runtime behind a wrapper. Anything else is returned as it is."""
        if binary.startswith(WRAPPER):
            binary = str(FOLDER / binary)
        usual = self._wraps.get(Path(binary).name) if Path(binary).parent in (FOLDER, SPARE) else None
        real = _wrapped(binary) or usual or binary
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
        wrapper = f"{WRAPPER}-{os.path.basename(found)}"
        usual = self._wraps.get(wrapper, "")
        if not (os.path.exists(usual) and os.path.samefile(usual, found)):
            wrapper += "-" + hashlib.sha256(os.fsencode(found)).hexdigest()[:8]
            self._wraps[wrapper] = found
        return str(self.folder / wrapper)

    def edits(self) -> list[Edit]:
        """Also renews those in the other folder, which older containers may name."""
        texts = {HOOK: self._fill("hook.sh", "hook")}
        for wrapper, real in self._wraps.items():
            if _wrapped(real):
                raise SetupError(f"{real} is bayplan's wrapper, which would call itself; restore the runtime")
            texts[wrapper] = self._fill("runtime.sh", "wrapper", real)
        paths = [*(self.folder / name for name in texts), *(it for it in _changeable() if it.name in texts)]
        return [Edit(path, texts[path.name], 0o755) for path in dict.fromkeys(paths)]

    def removals(self, is_named: Callable[[str], bool]) -> list[Edit]:
        """Removes the programs. Those that are still named somewhere stay, and only pass calls on."""
        texts = {}
        for path in _changeable():
            if path.name == HOOK:
                texts[path] = f"#!/bin/sh\n{_UNINSTALL_NOTE}exit 0\n"
            elif real := _wrapped(str(path)):
                header = f"{_HEAD.decode()}{json.dumps(real)}\n{_UNINSTALL_NOTE}"
                texts[path] = f'{header}exec {shlex.quote(real)} "$@"\n'
        return [Edit(path, text if is_named(str(path)) else None, 0o755) for path, text in texts.items()]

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


def label() -> None:
    """Under SELinux, nothing in /var/lib counts as a program until it is labelled."""
    if SPARE.exists():
        selinux.label(SPARE, selinux.PROGRAM)


def _changeable() -> list[Path]:
    """The files that are named as programs are, unless their folder is read-only."""
    folders = (folder for folder in (FOLDER, SPARE) if not edits.is_read_only(folder))
    return [it for folder in folders for name in (HOOK, f"{WRAPPER}*") for it in sorted(folder.glob(name))]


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
