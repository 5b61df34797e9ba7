"""What has to change in containerd for a choice of doors."""

import contextlib
import json
import os
import shutil
import tomllib
from collections.abc import Iterator
from pathlib import Path

from tomlkit.exceptions import TOMLKitError

from agent import files
from agent.doors.installed_doors import HOOKS, NRI, WRAPPER, Doors
from agent.errors import SetupError
from agent.host import runtime_marks
from agent.install import containerd_files, containerd_text, edits, hooks, runtimes, toml_text, validator
from agent.install.containerd_text import CRI, NRI_NAMES, Handler
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.install.runtimes import Setup, Table, below

BUNDLES = Path(files.CONTAINERD_BUNDLES)
SPEC = "bayplan-spec-{}.json"  # beside the configuration, since CRI does not start without it
_KEYS = validator.CONTAINERD


def plan(command: list[str], doors: Doors, required: bool | None, programs: Programs) -> Setup:
    """With None for `required`, that stays as it is."""
    path = containerd_files.main(command)
    dump = containerd_files.dump(command[0], path)
    present = containerd_text.handlers(dump)
    wanted, specs = {}, {}
    for name, table in present.items():
        old = Handler.of(table)
        spec = _source(old.base_spec)
        if HOOKS in doors:
            made = path.with_name(SPEC.format(name))
            specs[made] = _spec(command[0], spec, programs.hook)
            spec = str(made)
        globs = containerd_text.annotations(old.annotations, bool(doors - {NRI}))
        wanted[name] = Handler(_binary(old.binary, WRAPPER in doors, programs), spec, globs)

    nri = nri_table(dump, doors)
    validation = below(nri, validator.TABLE)
    if required is None:
        required = NRI in doors and validator.requires(validation, _KEYS)
    if required:
        validator.check_present(validation, _KEYS)
    before = containerd_files.read(path) or {path.resolve(): "version = 2\n"}
    texts = dict(before)
    file = containerd_files.deciding_file(texts, CRI, dump)
    with _editing(file):
        version = containerd_files.version(texts, file, dump)
        texts[file] = containerd_text.set_handlers(texts[file], present, wanted, version)
    for file in texts:
        with _editing(file):
            if not required and validator.requires(validation, _KEYS):
                texts[file] = containerd_text.stop_requiring(texts[file])
            if NRI not in doors:
                texts[file] = containerd_text.restore_nri(texts[file])
    file = containerd_files.deciding_file(texts, NRI_NAMES, dump)
    with _editing(file):
        version = containerd_files.version(texts, file, dump)
        if NRI in doors and nri.get("disable"):
            texts[file] = containerd_text.enable_nri(texts[file], version)
        if required:
            texts[file] = containerd_text.require(
                texts[file], validator.requiring(validation, _KEYS), version
            )
    if texts != before:
        _check(containerd_files.dump_drafts(command[0], texts), [*texts], wanted, NRI in doors, required)
    changes = [
        *(Edit(made, spec) for made, spec in specs.items()),
        *(Edit(file, text, operator_file=True) for file, text in texts.items() if text != before[file]),
        *(Edit(made, None) for made in _unused(path, specs, dump, wanted)),
    ]
    if any(edits.is_read_only(edit.path) for edit in edits.needed(changes)):
        raise SetupError(
            f"containerd's configuration {path} has to change, but is on a read-only file system; "
            f"copy it to {containerd_files.CONFIG}, and restart containerd with that as its --config"
        )
    return Setup(
        changes,
        serves=bool(wanted),
        exemption=validator.exemption(validation, _KEYS) if required else "",
        marks=_marks(texts, doors, required),
    )


def nri_table(dump: Table, doors: Doors) -> Table:
    if NRI in doors and containerd_text.NRI not in below(dump, "plugins"):
        raise SetupError("this containerd has no NRI; upgrade it to 1.7 or later, or use --door wrapper")
    return below(dump, "plugins", containerd_text.NRI)


def without_bayplan(path: Path, text: str, programs: Programs) -> str:
    """The text without anything that needs bayplan, whoever wrote it."""
    with _editing(path):
        for plugin in CRI.values():
            above = ("plugins", plugin, "containerd", "runtimes")
            for name, table in below(tomllib.loads(text), *above).items():
                old, here = Handler.of(table), (*above, name)
                if (binary := _binary(old.binary, False, programs)) != old.binary:
                    text = toml_text.put(text, (*here, "options"), "BinaryName", binary or None)
                if (spec := _source(old.base_spec)) != old.base_spec:
                    text = toml_text.put(text, here, "base_runtime_spec", spec or None)
                if (binary, spec) != old[:2] and old.annotations:
                    globs = containerd_text.annotations(old.annotations, False)
                    text = toml_text.put(text, here, "pod_annotations", globs or None)
        return containerd_text.restore_nri(containerd_text.stop_requiring(text))


def unwrapped_pods() -> int:
    """How many sandboxes predate the wrapper. Their containers go on using the sandbox's binary."""
    return sum(
        "bayplan-runtime" not in (files.read(str(bundle / "runtime")) or "")
        for bundle in BUNDLES.glob("*")
        if '"io.kubernetes.cri.container-type":"sandbox"' in (files.read(str(bundle / "config.json")) or "")
    )


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TOMLKitError) as error:
        raise SetupError(f"{path}: {error}; give that table a header of its own") from None


def _binary(binary: str, wrapped: bool, programs: Programs) -> str:
    """The plain wrapper stands for an unset BinaryName, so that it can be unset again."""
    real = programs.unwrap(binary)
    if programs.is_default(binary) and os.path.basename(real) == "runc":
        real = ""
    wrapper = programs.wrap(real or "runc") if wrapped else None
    if wrapper is None:
        return real
    return wrapper if real else programs.default


def _source(spec: str) -> str:
    """The base spec that the operator gave the runtime, if any."""
    if not Path(spec).match(SPEC.format("*")):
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
        raise SetupError(f"{origin} is not an OCI spec: {error}; correct it, or use --door wrapper") from None


def _unused(path: Path, specs: dict[Path, str], dump: Table, wanted: dict[str, Handler]) -> list[Path]:
    """The generated specs to remove. Keeps one that the operator has given to a runtime of another kind."""
    others = (it for name, it in containerd_text.all_handlers(dump).items() if name not in wanted)
    used = {*specs, *(Path(Handler.of(table).base_spec) for table in others)}
    return sorted(set(path.parent.glob(SPEC.format("*"))) - used)


def _check(dump: Table, paths: list[Path], wanted: dict[str, Handler], nri: bool, required: bool) -> None:
    """How files are merged differs between versions, so containerd's own dump decides."""
    found, table = containerd_text.handlers(dump), below(dump, "plugins", containerd_text.NRI)
    wrong = [f"its runtime {name}" for name, it in wanted.items() if Handler.of(found.get(name, {})) != it]
    if nri and table.get("disable"):
        wrong.append("turning NRI on")
    if validator.requires(below(table, validator.TABLE), _KEYS) != required:
        wrong.append("its required plugins")
    if wrong and len(paths) > 1:
        raise SetupError(
            f"a file that {paths[0]} imports overrules {wrong[0]}; keep each plugin's settings in one file"
        )
    if wrong:
        raise SetupError(
            f"containerd ignores what bayplan would write in {paths[0]} for {wrong[0]}; check that the "
            "first line names its version, such as `version = 2`, and that its tables are of that version"
        )


def _marks(texts: dict[Path, str], doors: Doors, required: bool) -> dict[str, list[str]]:
    in_use = {
        runtime_marks.WRAPPER: WRAPPER in doors,
        runtime_marks.HOOKS: HOOKS in doors,
        runtime_marks.REQUIRED: required,
    }
    found = {str(file): [it for it in in_use if in_use[it] and it in text] for file, text in texts.items()}
    return {file: marks for file, marks in found.items() if marks}
