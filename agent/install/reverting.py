"""Takes bayplan's changes out of a TOML file that someone has edited since. Text in, text out."""

import contextlib
import tomllib
from typing import Any

from agent.install import toml_text
from agent.install.runtimes import Table, below

Key = tuple[str, ...]

# The other keys that bayplan adds to a runtime or to the validator only make that table complete.
_DOORS = ("BinaryName", "base_runtime_spec", "pod_annotations", "required_plugins")


def without(text: str, original: str, written: str) -> str:
    """`text` less the changes that made `written` of `original`. Raises ValueError."""
    before, ours, now = (tomllib.loads(each) for each in (original, written, text))
    old, new, present = _flat(before), _flat(ours), _flat(now)
    text = toml_text.unmarked(text)
    for key in sorted({*old, *new} - {("version",)}):
        was, made, value = old.get(key), new.get(key), present.get(key)
        if was == made or (key[-1] not in _DOORS and _is_built_on(key, ours, now)):
            continue
        if value == made:
            text = toml_text.put(text, key[:-1], key[-1], was)
        elif isinstance(value, list) and isinstance(made, list):
            theirs = [each for each in value if each not in made or each in (was or ())]
            text = toml_text.put(text, key[:-1], key[-1], theirs)
    return _without_empty_tables(text, original, written)


def _flat(table: Table, above: Key = ()) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for name, value in table.items():
        found |= _flat(value, (*above, name)) if isinstance(value, dict) else {(*above, name): value}
    return found


def _is_built_on(key: Key, ours: Table, now: Table) -> bool:
    """Whether the operator has changed the runtime or the validator that the key belongs to."""
    for name, more in ("runtimes", 2), ("default_validator", 1):
        if name in key:
            table = key[: key.index(name) + more]
            return below(ours, *table) != below(now, *table)
    return False


def _without_empty_tables(text: str, original: str, written: str) -> str:
    """containerd 1.x takes even an empty table to replace its default."""
    added = {line.strip() for line in written.splitlines()} - {line.strip() for line in original.splitlines()}
    lines, meaning = text.splitlines(keepends=True), _flat(tomllib.loads(text))
    for place in reversed(range(len(lines))):
        if lines[place].strip() in added and lines[place].lstrip().startswith("["):
            shorter = lines[:place] + lines[place + 1 :]
            with contextlib.suppress(ValueError):
                if _flat(tomllib.loads("".join(shorter))) == meaning:
                    lines = shorter
    return "".join(lines)
