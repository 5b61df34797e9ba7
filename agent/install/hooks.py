"""bayplan's hooks, as hooks.d files and in a base spec."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agent.errors import SetupError
from agent.install.edits import Edit
from agent.install.programs import HOOK

FOLDER = Path("/usr/share/containers/oci/hooks.d")  # the only one that CRI-O and Podman both read by default
STAGES = ("createRuntime", "poststop")
# Longer than the hook waits for the agent, so that it is the hook that says what went wrong.
_TIMEOUT = 45
# containerd drops a field that it does not know, so this one reaches no container.
SOURCE = "bayplanMadeFrom"


def _entry(program: str, stage: str) -> dict[str, Any]:
    return {"path": program, "args": [HOOK, stage], "timeout": _TIMEOUT}


def drop_ins(program: str | None, folders: Sequence[str] | None, reader: str) -> list[Edit]:
    """The hook files for CRI-O or Podman, whose hooks_dir is `folders`. With no program, their removal."""
    read = [FOLDER] if folders is None else [Path(folder) for folder in folders]
    if program and not read:
        raise SetupError(f"{reader}'s hooks_dir is empty; add {FOLDER} to it, or use --door wrapper")
    if program:
        read = [FOLDER] if FOLDER in read else read[-1:]
    edits = []
    # A hook learns its stage only from its arguments, which all stages of a file share.
    for stage in STAGES:
        hook = _entry(program or "", stage)
        content = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": [stage]}
        text = json.dumps(content, indent=2) + "\n" if program else None
        edits += [Edit(folder / f"bayplan-{stage}.json", text) for folder in read]
    return edits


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
