"""What has to change in CRI-O for a choice of doors."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import tomlkit

from agent.doors.installed_doors import HOOKS, NRI, WRAPPER, Doors
from agent.errors import SetupError
from agent.install import hooks, runtimes, validator
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.install.runtimes import Setup, Table, below

CONFIG, FOLDER = "/etc/crio/crio.conf", "/etc/crio/crio.conf.d"
_SOCKET = "/var/run/crio/crio.sock"
_NRI = "90-bayplan.conf"
_WRAPPERS = "zz-bayplan.conf"  # the last file to name a runtime wins
REQUIRED_FILE = "zz-bayplan-required.conf"
_HOOKS = "zz-bayplan-hooks.conf"
_OURS = (_NRI, _WRAPPERS, REQUIRED_FILE, _HOOKS)
_VALIDATOR, _KEYS = ("crio", "nri", validator.TABLE), validator.CRIO
_NOTE = "# Written by `bayplan install`. Change a runtime in its own file, then install again.\n\n"


def plan(command: list[str], doors: Doors, required: bool | None, programs: Programs) -> Setup:
    """With None for `required`, that stays as it is."""
    others = operator_files(command)
    dump = _running_configuration(command, others)
    texts: dict[str, str | None] = {_WRAPPERS: None, REQUIRED_FILE: None, _HOOKS: None}
    if WRAPPER in doors:
        texts[_WRAPPERS] = drop_in(dump, [*others.values()], programs.wrap)
    if NRI not in doors:
        texts[_NRI] = None
    elif not below(dump, "crio", "nri").get("enable_nri"):
        texts[_NRI] = "[crio.nri]\nenable_nri = true\n"

    running, validation = below(dump, *_VALIDATOR), _validator_table(others)
    if required is None:
        required = NRI in doors and validator.requires(running, _KEYS)
    if not required:
        check_not_required(others)
    else:
        validator.check_present(running, _KEYS)
        if settings := validator.requiring(validation, _KEYS):
            texts[REQUIRED_FILE] = _NOTE + tomlkit.dumps({"crio": {"nri": {validator.TABLE: settings}}})
    folders = _operator_hooks_dir(command, dump, others)
    if HOOKS in doors and (extended := hooks.extended_dirs(folders)):
        if runtimes.option(command, "--hooks-dir"):
            raise SetupError(f"CRI-O's --hooks-dir is read-only; add a last one for {hooks.SPARE}")
        texts[_HOOKS] = _NOTE + tomlkit.dumps({"crio": {"runtime": {"hooks_dir": extended}}})
    return Setup(
        [_edit(command, name, text) for name, text in texts.items()],
        hooks.drop_ins(programs.hook if HOOKS in doors else None, folders, "CRI-O"),
        serves=HOOKS in doors or bool(texts[_WRAPPERS]),
        exemption=validator.exemption(validation, _KEYS) if required else "",
    )


def removals(command: list[str]) -> list[Edit]:
    return [_edit(command, name, None) for name in _OURS]


def operator_files(command: list[str]) -> dict[Path, Table]:
    """The operator's files, in the order in which CRI-O reads them."""
    main = Path(runtimes.option(command, "-c", "--config") or CONFIG)
    paths = (main, *sorted(_folder(command).rglob("*")))
    return {path: runtimes.load(path) for path in paths if path.name not in _OURS}


def check_not_required(others: Mapping[Path, Table]) -> None:
    if validator.requires(_validator_table(others), _KEYS):
        path = [it for it, file in others.items() if _KEYS.plugins in below(file, *_VALIDATOR)][-1]
        raise SetupError(f"{path} requires bayplan; take it out of {_KEYS.plugins} there and restart CRI-O")


def _running_configuration(command: list[str], others: Mapping[Path, Table]) -> Table:
    """Asks as `crio status config` does, which CRI-O has only since 1.28."""
    import httpx2

    in_files = [it for file in others.values() if (it := below(file, "crio", "api").get("listen"))]
    socket = runtimes.option(command, "--listen") or (in_files[-1] if in_files else _SOCKET)
    try:
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=socket), timeout=30, trust_env=False) as client:
            text = client.get("http://crio/config").raise_for_status().text
    except httpx2.HTTPError as error:
        raise SetupError(
            f"CRI-O does not give its configuration on {socket} ({error}); see `journalctl -u crio`"
        ) from None
    return runtimes.parse(text, f"the configuration on {socket}")


def _operator_hooks_dir(command: list[str], dump: Table, others: Mapping[Path, Table]) -> list[str] | None:
    """The running configuration shows bayplan's copy, if there is one."""
    tables = [*others.values()] if (_folder(command) / _HOOKS).exists() else [dump]
    listed = [below(table, "crio", "runtime").get("hooks_dir") for table in tables]
    return next((folders for folders in reversed(listed) if folders is not None), None)


def _validator_table(others: Mapping[Path, Table]) -> Table:
    return {key: value for file in others.values() for key, value in below(file, *_VALIDATOR).items()}


def _folder(command: list[str]) -> Path:
    return Path(runtimes.option(command, "-d", "--config-dir") or FOLDER)


def _edit(command: list[str], name: str, text: str | None) -> Edit:
    # CRI-O reads every file in the folder, whatever its name.
    return Edit(_folder(command) / name, text, draft=_folder(command).with_name(f".{name}"))


def drop_in(dump: Table, files: Sequence[Table], wrap: Callable[[str], str | None]) -> str | None:
    """Repeats each runtime's whole table, because a drop-in replaces it.

    The tables come from the operator's files, since the running configuration shows the last drop-in's copy.
    Only a built-in runtime is in no file.
    """
    running = below(dump, "crio", "runtime", "runtimes")
    tables: dict[str, Table] = {
        # Some versions print a computed field too, under its name in Go.
        name: {key: value for key, value in running[name].items() if key.islower()}
        for name in ("crun", "runc")
        if name in running
    }
    for file in files:
        tables |= below(file, "crio", "runtime", "runtimes")
    wrapped = {
        name: {**table, "runtime_path": wrapper}
        for name, table in sorted(tables.items())
        if table.get("runtime_type", "") in ("", "oci")
        and not table.get("inherit_default_runtime")
        and (wrapper := wrap(table.get("runtime_path") or name))
    }
    return _NOTE + tomlkit.dumps({"crio": {"runtime": {"runtimes": wrapped}}}) if wrapped else None
