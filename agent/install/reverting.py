"""Takes bayplan's changes out of a TOML file that someone has edited since. Text in, text out."""

import contextlib
import tomllib
from typing import Any

from agent.install import toml_text
from agent.install.runtimes import Table, below

Key = tuple[str, ...]

# The other keys that bayplan adds to a runtime or to the validator only make that table complete.
_DOOR_KEYS = ("BinaryName", "base_runtime_spec", "pod_annotations", "required_plugins")


def without(text: str, original: str, written: str) -> str:
    """`text` without the changes that turned `original` into `written`. Raises ValueError."""
    before, ours, now = (tomllib.loads(each) for each in (original, written, text))
    old, new, present = _flat(before), _flat(ours), _flat(now)
    text = toml_text.unmarked(text)
    for key in sorted({*old, *new} - {("version",)}):
        old_value, our_value, value = old.get(key), new.get(key), present.get(key)
        if old_value == our_value or (key[-1] not in _DOOR_KEYS and _operator_changed_table(key, ours, now)):
            continue
        if value == our_value:
            text = toml_text.put(text, key[:-1], key[-1], old_value)
        elif isinstance(value, list) and isinstance(our_value, list):
            kept = [each for each in value if each not in our_value or each in (old_value or ())]
            text = toml_text.put(text, key[:-1], key[-1], kept)
    return _without_empty_tables(text, original, written)


def _flat(table: Table, above: Key = ()) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for name, value in table.items():
        found |= _flat(value, (*above, name)) if isinstance(value, dict) else {(*above, name): value}
    return found


def _operator_changed_table(key: Key, ours: Table, now: Table) -> bool:
    """Whether the operator has changed the runtime or the validator that the key belongs to."""
    for name, depth in ("runtimes", 2), ("default_validator", 1):
        if name in key:
            table = key[: key.index(name) + depth]
            return below(ours, *table) != below(now, *table)
    return False


def _without_empty_tables(text: str, original: str, written: str) -> str:
    """containerd 1.x takes even an empty table to replace its default."""
    added = {line.strip() for line in written.splitlines()} - {line.strip() for line in original.splitlines()}
    lines, meaning = text.splitlines(keepends=True), _flat(tomllib.loads(text))
    for index in reversed(range(len(lines))):
        if lines[index].strip() in added and lines[index].lstrip().startswith("["):
            shorter = lines[:index] + lines[index + 1 :]
            with contextlib.suppress(ValueError):
                if _flat(tomllib.loads("".join(shorter))) == meaning:
                    lines = shorter
    return "".join(lines)
