"""What has to change in containerd for a choice of doors."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from tomlkit.exceptions import TOMLKitError

from agent import files
from agent.errors import SetupError
from agent.install import containerd_text, edits, hooks, runtimes
from agent.install.containerd_text import Handler
from agent.install.doors import HOOKS, NRI, WRAPPER, Doors
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.install.runtimes import Table

CONFIG = "/etc/containerd/config.toml"
BUNDLES = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
_SPEC = "bayplan-spec-{}.json"  # beside the configuration, since CRI does not start without it


def plan(command: list[str], doors: Doors, programs: Programs) -> list[Edit]:
    path = Path(runtimes.option(command, "-c", "--config") or CONFIG)
    dump = _dump(command[0], path)
    present = containerd_text.handlers(dump)
    wanted, specs = {}, {}
    for name, table in present.items():
        old = Handler.of(table)
        spec = _source(old.base_spec)
        if HOOKS in doors:
            made = path.with_name(_SPEC.format(name))
            specs[made], spec = _spec(command[0], spec, programs.hook), str(made)
        globs = containerd_text.annotations(old.annotations, bool(doors - {NRI}))
        wanted[name] = Handler(_binary(old.binary, WRAPPER in doors, programs), spec, globs)

    nri = dump.get("plugins", {}).get(containerd_text.NRI)
    if NRI in doors and nri is None:
        raise SetupError("this containerd has no NRI; upgrade it to 1.7 or later, or use --door wrapper")
    before = edits.current(path) or "version = 2\n"
    try:
        text = containerd_text.set_handlers(before, present, wanted)
        if text != before:
            _try_out(command[0], path, text, wanted)
        if NRI not in doors:
            text = containerd_text.restore_nri(text)
        elif nri.get("disable"):
            text = containerd_text.enable_nri(text)
    except (ValueError, TOMLKitError) as error:
        raise SetupError(f"{path}: {error}; give that table a header of its own") from None
    return [
        *(Edit(made, spec) for made, spec in specs.items()),
        *([Edit(path.resolve(), text)] if text != before else []),
        *(Edit(made, None) for made in _unused(path, specs, dump, wanted)),
    ]


def unwrapped_pods() -> int:
    """How many sandboxes predate the wrapper. Their containers go on using the sandbox's binary."""
    return sum(
        "bayplan-runtime" not in (files.read(str(bundle / "runtime")) or "")
        for bundle in BUNDLES.glob("*")
        if '"io.kubernetes.cri.container-type":"sandbox"' in (files.read(str(bundle / "config.json")) or "")
    )


def _dump(containerd: str, path: Path) -> Table:
    # The daemon does without a file, but this command does not.
    return runtimes.dump(containerd, "--config", str(path) if path.exists() else os.devnull, "config", "dump")


def _binary(binary: str, wrapped: bool, programs: Programs) -> str:
    """The plain wrapper stands for an unset BinaryName, so that it can be unset again."""
    real = programs.unwrap(binary)
    if binary == programs.default and os.path.basename(real) == "runc":
        real = ""
    wrapper = programs.wrap(real or "runc") if wrapped else None
    if wrapper is None:
        return real
    return wrapper if real else programs.default


def _source(spec: str) -> str:
    """The base spec that the operator gave the runtime, if any."""
    if not Path(spec).match(_SPEC.format("*")):
        return spec
    try:
        return str(json.loads(Path(spec).read_bytes())[hooks.SOURCE])
    except (OSError, ValueError, KeyError):
        raise SetupError(f"{spec} is damaged or gone; take it out of containerd's configuration") from None


def _spec(containerd: str, source: str, hook: str) -> str:
    if source:
        text = Path(source).read_text()
    elif ctr := shutil.which("ctr", path=os.path.dirname(containerd)) or shutil.which("ctr"):
        text = runtimes.output(ctr, "oci", "spec")
    else:
        raise SetupError("the hooks need containerd's default spec; install ctr, or use --door wrapper")
    try:
        return hooks.base_spec(text, source, hook)
    except (ValueError, LookupError, AttributeError, TypeError) as error:
        origin = source or "what `ctr oci spec` prints"
        raise SetupError(f"{origin} is no OCI spec: {error}; correct it, or use --door wrapper") from None


def _unused(path: Path, specs: dict[Path, str], dump: Table, wanted: dict[str, Handler]) -> list[Path]:
    """Spares a spec that the operator has given to a runtime of another kind."""
    others = (it for name, it in containerd_text.all_handlers(dump).items() if name not in wanted)
    used = {*specs, *(Path(Handler.of(table).base_spec) for table in others)}
    return sorted(set(path.parent.glob(_SPEC.format("*"))) - used)


def _try_out(containerd: str, path: Path, text: str, wanted: dict[str, Handler]) -> None:
    """Asks containerd what it would make of the text, because an imported file can overrule it."""
    # Imports are relative to the file.
    with tempfile.NamedTemporaryFile("w", dir=path.parent if path.exists() else None, prefix=".") as draft:
        draft.write(text)
        draft.flush()
        found = containerd_text.handlers(_dump(containerd, Path(draft.name)))
    for name, handler in wanted.items():
        if Handler.of(found.get(name, {})) != handler:
            raise SetupError(
                f"a file that {path} imports overrules its runtime {name}; move the CRI settings into {path}"
            )
