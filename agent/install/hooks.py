"""bayplan's hooks, as hooks.d files and in a base spec."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent.errors import SetupError
from agent.install import edits
from agent.install.edits import Edit
from agent.install.programs import HOOK

FOLDER = Path("/usr/share/containers/oci/hooks.d")  # the only one that CRI-O and Podman both read by default
# For a read-only /usr. A folder of its own, so that adding it to hooks_dir turns on no other hook.
SPARE = Path("/etc/containers/oci/bayplan-hooks.d")
STAGES = ("createRuntime", "poststop")
# Longer than the hook waits for the agent, so that it is the hook that says what went wrong.
_TIMEOUT = 45
# containerd drops a field that it does not know, so this one reaches no container.
SOURCE = "bayplanMadeFrom"


def _entry(program: str, stage: str) -> dict[str, Any]:
    return {"path": program, "args": [HOOK, stage], "timeout": _TIMEOUT}


def _read(folders: Sequence[str] | None) -> list[Path]:
    return [FOLDER] if folders is None else [Path(folder) for folder in folders]


def _chosen(read: Sequence[Path]) -> Path:
    folder = FOLDER if FOLDER in read else read[-1]
    return SPARE if edits.is_read_only(folder) else folder


def extended_dirs(folders: Sequence[str] | None) -> list[str] | None:
    """What a hooks_dir has to become for the hooks to be read, or None if it will do.

    A file in a later folder replaces one of the same name, such as a hook that cannot be removed.
    """
    read = _read(folders)
    return [*map(str, read), str(SPARE)] if read and _chosen(read) not in read else None


def drop_ins(program: str | None, folders: Sequence[str] | None, reader: str) -> list[Edit]:
    """The hook files for CRI-O or Podman, whose hooks_dir is `folders`. With no program, their removal."""
    read = _read(folders)
    if program and not read:
        raise SetupError(f"{reader}'s hooks_dir is empty; add {FOLDER} to it, or use --door wrapper")
    targets = [_chosen(read)] if program else [it for it in (*read, SPARE) if not edits.is_read_only(it)]
    changes = []
    # A hook learns its stage only from its arguments, which all stages of a file share.
    for stage in STAGES:
        hook = _entry(program or "", stage)
        content = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": [stage]}
        text = json.dumps(content, indent=2) + "\n" if program else None
        changes += [Edit(folder / f"bayplan-{stage}.json", text) for folder in targets]
    return changes


def base_spec(text: str, source: str, program: str) -> str:
    """The spec with the hooks. `source` is the file that it is from, or empty for containerd's default."""
    spec = json.loads(text)
    if not source:
        # containerd clears these only when it has no base spec, and they allow just 1024 open files.
        spec.get("process", {}).pop("rlimits", None)
    hooks = spec["hooks"] = spec.get("hooks") or {}
    for stage in STAGES:
        others = [hook for hook in hooks.get(stage) or () if os.path.basename(hook["path"]) != HOOK]
        hooks[stage] = [*others, _entry(program, stage)]
    return json.dumps({**spec, SOURCE: source}, indent=2) + "\n"
