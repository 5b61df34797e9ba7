"""The doors in containerd's config.toml. Text in, text out."""

import re
import tomllib
from collections.abc import Mapping
from typing import NamedTuple

from agent.install import toml_text, validator
from agent.install.runtimes import Table, below
from agent.policy.annotations import KEYS, PATTERNS
from agent.policy.settings import SUFFIX

NRI = "io.containerd.nri.v1.nri"
NRI_NAMES = {1: "nri", 2: NRI, 3: NRI}
CRI = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}  # by the file's version
SHIM = "io.containerd.runc.v2"

# By the suffix, so that a misspelt key arrives and is refused. A * does not cross the / before a scope.
GLOBS = [
    key + scope
    for key in (f"*{SUFFIX}", *sorted(key for key in KEYS if not key.endswith(SUFFIX)), *PATTERNS)
    for scope in ("", "/*")
]
_KEYS = validator.CONTAINERD


class Handler(NamedTuple):
    """What the doors change in a runtime's table. Empty stands for unset."""

    binary: str
    base_spec: str
    annotations: list[str]

    @classmethod
    def of(cls, table: Table) -> "Handler":
        binary = below(table, "options").get("BinaryName", "")
        return cls(binary, table.get("base_runtime_spec", ""), table.get("pod_annotations", []))


def all_handlers(dump: Table) -> dict[str, Table]:
    """The runtimes in `containerd config dump`, whose version can be later than the file's."""
    found = (below(dump, "plugins", CRI[version], "containerd", "runtimes") for version in (3, 2))
    return next(filter(None, found), {})


def handlers(dump: Table) -> dict[str, Table]:
    """The runtimes that use the runc shim. Empty if CRI is off, as it is for Docker."""
    if set(CRI.values()) & set(dump.get("disabled_plugins", ())):
        return {}
    return {name: table for name, table in all_handlers(dump).items() if table.get("runtime_type") == SHIM}


def annotations(globs: list[str], wanted: bool) -> list[str]:
    """The list with or without bayplan's globs. Those before the first of them are the operator's."""
    start = globs.index(GLOBS[0]) if GLOBS[0] in globs else len(globs)
    if wanted and set(GLOBS) <= set(globs[start:]):
        return globs
    operators_globs = globs[:start] + [glob for glob in globs[start:] if glob not in GLOBS]
    return operators_globs + GLOBS if wanted else operators_globs


def set_handlers(
    text: str, present: Mapping[str, Table], wanted: Mapping[str, Handler], version: int = 0
) -> str:
    """`present` is how containerd reads the text, its defaults included."""
    document = tomllib.loads(text)
    runtimes = ("plugins", CRI[_version(text, version)], "containerd", "runtimes")
    for name, handler in wanted.items():
        table, options = (*runtimes, name), (*runtimes, name, "options")
        old = Handler.of(present[name])
        if old == handler:
            continue
        # Before 2.0, a runtime that the file names starts from nothing instead of from its defaults.
        text = toml_text.put(text, table, "runtime_type", SHIM)
        if not below(document, *table):
            for key, value in below(present[name], "options").items():
                if value:
                    text = toml_text.put(text, options, key, value)
        if handler.annotations != old.annotations:
            text = toml_text.put(text, table, "pod_annotations", handler.annotations or None)
        if handler.base_spec != old.base_spec:
            text = toml_text.put(text, table, "base_runtime_spec", handler.base_spec or None)
        if handler.binary != old.binary:
            text = toml_text.put(text, options, "BinaryName", handler.binary or None)
    return text


def enable_nri(text: str, version: int = 0) -> str:
    """Marks the line, so that bayplan later turns NRI off only where it turned it on."""
    return toml_text.put_marked(text, ("plugins", NRI_NAMES[_version(text, version)]), "disable", False)


def restore_nri(text: str) -> str:
    return re.sub(rf"(\bdisable\s*=\s*)false([^\r\n]*){toml_text.MARK}", r"\1true\2", text)


def require(text: str, settings: Table, version: int = 0) -> str:
    table = ("plugins", NRI_NAMES[_version(text, version)], validator.TABLE)
    for key, value in settings.items():
        put = toml_text.put_marked if key == _KEYS.enable else toml_text.put
        text = put(text, table, key, value)
    return text


def stop_requiring(text: str) -> str:
    """Takes bayplan off the required plugins, and turns the validator off if it is on only for that."""
    for table in {("plugins", name, validator.TABLE) for name in NRI_NAMES.values()}:
        validation = below(tomllib.loads(text), *table)
        if validator.lists_bayplan(validation, _KEYS):
            others = validator.others(validation, _KEYS)
            text = toml_text.put(text, table, _KEYS.plugins, others)
            value = "true" if others else "false"
            text = re.sub(rf"(\benable\s*=\s*)true([^\r\n]*){toml_text.MARK}", rf"\1{value}\2", text)
    return text


def _version(text: str, given: int) -> int:
    return given or min(int(tomllib.loads(text).get("version", 1)), 3)
