"""Leaves a working node, or the node as it was. Running it again, from any environment, upgrades."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agent import config_files, files
from agent.doors import installed_doors
from agent.doors.installed_doors import HOOKS, NRI, WRAPPER, Doors
from agent.engine import host_restore
from agent.errors import SetupError, counted
from agent.hooks import bypass, relay_control
from agent.hooks.oci import bundles
from agent.host import runtime_marks
from agent.install import (
    cleanup,
    command_link,
    containerd,
    crio,
    edits,
    extension,
    hooks,
    k3s,
    manifest,
    podman,
    preview,
    programs,
    restarting,
    runtimes,
    systemctl,
    templates,
    units,
)
from agent.install.edits import Edit
from agent.install.programs import Programs
from agent.install.runtimes import Setup
from agent.install.units import RELAY
from agent.listing import gpus_at_risk
from agent.policy.config import Paths
from agent.text import printable

UNITS = Path("/etc/systemd/system")
UDEV = Path("/etc/udev/rules.d")

Say = Callable[[str], None]


class Plan(NamedTuple):
    config: str
    paths: Paths
    doors: Doors
    runtime: str | None  # the unit
    setup: Setup  # with only the edits that are needed
    units: dict[str, str]
    own: list[Edit]  # all of bayplan's own files, as they are to be
    notes: Sequence[str] = ()


def install(
    config: str,
    chosen: Doors,
    say: Say,
    *,
    required: bool | None = None,
    dry_run: bool = False,
    risk_gpus: bool = False,
) -> None:
    if required and NRI not in chosen:
        raise SetupError("--required is about the NRI plugin; add nri to --door, or leave --required out")
    loaded = config_files.load(config)
    old = loaded.paths._replace(run_dir=manifest.load().run_dir or loaded.paths.run_dir)
    if old != loaded.paths and host_restore.pending(old):
        raise SetupError(
            f"{old.run_dir} has the only record of the host's own settings; put paths.run_dir back, "
            "or run `bayplan uninstall` first"
        )
    plan = _plan(config, loaded.paths, chosen, required)
    setup = plan.setup
    _check_gpus(loaded.paths, say, go_on=risk_gpus or dry_run)
    for line in _summary(plan, diffs=dry_run):
        say(line)
    if loaded.agent.mode == "observe":
        say("bayplan only observes, and changes no container. Without agent.mode it would be so:")
    for line in preview.lines(loaded, chosen, exemption=setup.exemption):
        say(line)
    for line in _warnings(plan):
        say(line)
    if dry_run:
        say("Nothing was changed.")
    else:
        # With a generated configuration, the relay may not connect until the operator has changed that.
        connects = bool(plan.runtime) and not setup.advice
        reinstalling = bool(manifest.load().files)
        _execute(plan, wait=connects)
        if (
            reinstalling
        ):  # the relay has kept its connection, so the runtime has sent no new list of containers
            relay_control.wake(plan.paths.run_dir, relay_control.SYNCHRONIZE)
        for line in _outcome(plan, connects):
            say(line)
    for line in setup.advice:
        say(line)


def is_current(config: str) -> bool:
    """Whether installing again from this environment, with the same doors, would change no file."""
    plan = _plan(config, config_files.load(config).paths, installed_doors.choose(None), None)
    return not (edits.needed(plan.own) or plan.setup.with_restart or plan.setup.without_restart)


def is_required() -> bool:
    """Whether an installation has made the runtime require the plugin."""
    in_containerd = any(runtime_marks.REQUIRED in marks for marks in runtime_marks.load().values())
    return in_containerd or any(Path(name).name == crio.REQUIRED_FILE for name in manifest.load().files)


def upgrade(say: Say) -> None:
    """Installs and starts this version's units and programs. It restarts no runtime, and checks nothing."""
    previous, chosen = manifest.load(), installed_doors.choose(None)
    paths = config_files.find_paths(previous.config)._replace(
        run_dir=previous.run_dir, state_dir=previous.state_dir
    )
    try:
        _check_gpus(paths, say, go_on=False)
    except SetupError as error:  # the package's own upgrade must not fail for this
        if previous.python != sys.executable:
            say(f"WARNING: bayplan still runs from {previous.python}: {error}.")
            return
        edits.apply(
            edits.needed(Programs(paths).edits())
        )  # they name files of the package, and need no reload
        # The next agent is this version's, and learns from the runtime's list which containers to spare.
        systemctl.run("stop", units.AGENT)
        units.keep_periodic_check()
        relay_control.wake(paths.run_dir, relay_control.SYNCHRONIZE)
        say(f"WARNING: only the agent is upgraded: {error}.")
        return
    texts = templates.units(previous.config, paths)
    plan = Plan(
        previous.config, paths, chosen, None, Setup(), texts, _own_files(texts, Programs(paths), chosen)
    )
    _execute(plan, wait=systemctl.is_active(RELAY) and bool(runtimes.running()))
    # The runtime's list of containers has what an earlier release did not store.
    relay_control.wake(paths.run_dir, relay_control.SYNCHRONIZE)
    say("The running installation is upgraded.")
    if chosen - {NRI}:
        say("Run `bayplan install` so that the wrapper and the hooks get any new annotations too.")


def _check_gpus(paths: Paths, say: Say, *, go_on: bool) -> None:
    """Enabling a unit reloads systemd."""
    risks = gpus_at_risk.find(paths.host_root)
    for risk in risks:
        say(printable(f"WARNING: {risk.label}: {risk.message}; {risk.remedy}."))
    exposed = sum(risk.by_reload for risk in risks)
    if exposed and not go_on:
        raise SetupError(
            f"installing reloads systemd, which can take the GPUs of {counted(exposed, 'container')}; "
            "correct or drain those first, or run `bayplan install --risk-gpus`"
        )


def edit_again(say: Say, *, dry_run: bool = False) -> None:
    """Makes the installed doors' edits in containerd's files once more. It starts and stops nothing."""
    installed = manifest.load()
    if not installed.files:
        raise SetupError("bayplan is not installed here; run `bayplan install` without --edits-only")
    paths = config_files.find_paths(installed.config)._replace(
        run_dir=installed.run_dir, state_dir=installed.state_dir
    )
    command, chosen = runtimes.command(runtimes.CONTAINERD), installed_doors.choose(None)
    wrappers = Programs(paths)
    setup = containerd.plan(command, chosen, is_required() or None, wrappers)
    # They have another folder if /usr has become read-only since.
    missing = [edit for edit in wrappers.edits() if not edit.path.exists()]
    changes = edits.needed([*missing, *setup.with_restart])
    for edit in changes:
        for line in edits.described(edit, diff=dry_run):
            say(line)
    if dry_run or not changes:
        say("Nothing was changed.")
        return
    changes.append(_marks_file(setup))
    edits.apply([installed.after(changes, edits.missing_folders(missing)).edit(), *changes])
    programs.label()
    say("containerd reads these at its next start.")


def _marks_file(setup: Setup) -> Edit:
    return Edit(Path(runtime_marks.RECORD), json.dumps(setup.marks) + "\n" if setup.marks else None)


def _plan(config: str, paths: Paths, chosen: Doors, required: bool | None) -> Plan:
    wrappers, generated, notes = Programs(paths), k3s.running(), []
    runtime = generated.unit if generated else runtimes.running()
    if generated:
        setup = k3s.plan(generated, chosen, required, wrappers)
    elif runtime == runtimes.CONTAINERD:
        needed = chosen
        if chosen == {WRAPPER} and (older := containerd.unwrapped_pods()):
            needed |= {HOOKS}
            notes.append(
                f"Hooks will serve {counted(older, 'pod')} from before the wrapper. Install again later."
            )
        setup = containerd.plan(runtimes.command(runtime), needed, required, wrappers)
    elif runtime:
        setup = crio.plan(runtimes.command(runtime), chosen, required, wrappers)
    elif required is None:
        setup = Setup()
    else:
        raise SetupError("no runtime is running to require bayplan or not; start containerd or CRI-O first")
    # Remove the hooks of an earlier choice, unless a later edit in this list writes them again.
    without_restart = [
        *hooks.drop_ins(None, None, ""),
        *setup.without_restart,
        *podman.plan(chosen, wrappers),
    ]
    setup = setup._replace(
        with_restart=edits.needed(setup.with_restart), without_restart=edits.needed(without_restart)
    )
    if runtime and setup.with_restart:
        restarting.check_containers_survive(runtime)
    texts = templates.units(config, paths)
    own = [*_own_files(texts, wrappers, chosen), _marks_file(setup)]
    return Plan(config, paths, chosen, runtime, setup, texts, own, notes)


def _own_files(texts: dict[str, str], wrappers: Programs, chosen: Doors) -> list[Edit]:
    own = [*wrappers.edits(), *(Edit(UNITS / name, text, 0o644) for name, text in texts.items())]
    # udev notices a new file by itself.
    own.append(Edit(UDEV / templates.RULES.name, templates.RULES.read_text(), 0o644))
    installed = (it for it in map(Path, manifest.load().files) if it.is_relative_to(UNITS))
    own += [Edit(path, None) for path in installed if str(path.relative_to(UNITS)) not in texts]
    own += command_link.plan()
    return [*own, Edit(installed_doors.RECORD, installed_doors.as_text(chosen))]


def _summary(plan: Plan, *, diffs: bool) -> Iterator[str]:
    setup, own = plan.setup, edits.needed(plan.own)
    if own:
        yield "bayplan's own files:"
    for edit in own:
        yield from edits.described(edit, diff=diffs)
    if setup.with_restart or setup.without_restart:
        yield "The runtimes' configuration:"
    else:
        yield "No runtime's configuration changes."
    for edit in (*setup.with_restart, *setup.without_restart):
        yield from edits.described(edit, diff=diffs or edit.operator_file)
    if setup.with_restart:
        yield f"  restart {plan.runtime}, which leaves containers running"
    enabled = [*units.triggers(plan.units), *([RELAY] if NRI in plan.doors else [])]
    enabled += [extension.MERGER] if extension.is_lost_at_boot() else []
    yield f"Units to enable and start: {', '.join(enabled)}"
    yield from plan.notes
    if frozen := manifest.load().read_only_files():
        yield f"These are on a read-only file system, and stay as they are: {', '.join(frozen)}"


def _warnings(plan: Plan) -> Iterator[str]:
    if plan.setup.exemption:
        yield (
            "bayplan is required: while its relay is away, the runtime creates containers only for pods with "
            f'the annotation {plan.setup.exemption}: "true". Give that to all essential pods.'
        )
    if bypass.is_on(plan.paths.run_dir, plan.paths.state_dir):
        yield "WARNING: the bypass is on, so no container gets its settings until `bayplan bypass off`."
    yield from command_link.notes()
    for name in preview.static_managers(plan.paths):
        yield (
            f"WARNING: the kubelet's {name} manager is static, and will fight bayplan over cpusets. "
            "That is safe only in observe mode or with the kubelet stopped; see docs/migration.md."
        )


def _execute(plan: Plan, *, wait: bool) -> None:
    paths, setup, previous = plan.paths, plan.setup, manifest.load()
    own = edits.needed(plan.own)
    old_units = units.among(UNITS.glob("bayplan*"), UNITS)
    conf_d = Path(plan.config).with_name("conf.d")
    runtime_edits = [*setup.with_restart, *setup.without_restart]
    folders = edits.missing_folders(
        [*own, *runtime_edits, Edit(conf_d / "any", ""), Edit(Path(paths.state_dir, "any"), "")]
    )
    new_manifest = previous.after([*plan.own, *runtime_edits], folders)._replace(
        python=sys.executable, config=plan.config, run_dir=paths.run_dir, state_dir=paths.state_dir
    )
    restart = restarting.Restart(plan.runtime, paths) if plan.runtime and setup.with_restart else None
    changed = units.among((it.path for it in own), UNITS)
    had_relay = NRI in installed_doors.choose(None)
    if extension.is_lost_at_boot():
        extension.merge_at_boot()

    def apply(changes: Sequence[Edit]) -> None:
        back = edits.inverse(changes)
        undo.callback(lambda: edits.apply(edits.needed(back)))
        edits.apply(changes)

    # How to undo a step is registered before the step. A failure runs those in reverse.
    undo = contextlib.ExitStack()
    with edits.undone_on_failure(undo):
        undo.callback(edits.remove_if_empty, folders)
        undo.callback(_start_previous, old_units, changed, had_relay)
        apply([new_manifest.edit()])
        conf_d.mkdir(parents=True, exist_ok=True)
        os.makedirs(paths.state_dir, mode=0o700, exist_ok=True)
        units.stop_and_disable([name for name in old_units if name in changed and name not in plan.units])
        apply(own)
        programs.label()
        if not old_units:
            undo.callback(cleanup.clear, paths)
        undo.callback(
            units.stop_and_disable, [name for name in changed if name not in old_units and name in plan.units]
        )
        units.start(plan.units, [name for name in changed if name in old_units])
        if restart:
            undo.callback(restart.again)
            apply(setup.with_restart)
            restart.run()
        apply(setup.without_restart)
        # The relay goes last, so that it serves until the other doors are open.
        if NRI in plan.doors:
            units.start_relay(wait=wait)
        else:
            systemctl.run("disable", "--now", RELAY)
    Path(paths.run_dir, extension.TRIED).unlink(missing_ok=True)
    if plan.doors - {NRI}:
        files.replace(os.path.join(paths.run_dir, bundles.MISSED), "")


def _start_previous(old_units: list[str], changed: list[str], had_relay: bool) -> None:
    """Starts the previous installation again, if there was one. Its files are back in place."""
    if not old_units:
        systemctl.run("daemon-reload")
        return
    units.start({name: edits.current(UNITS / name) or "" for name in old_units}, changed)
    if had_relay:
        units.start_relay(wait=False)
    else:
        systemctl.run("disable", "--now", RELAY)


def _outcome(plan: Plan, connected: bool) -> Iterator[str]:
    if NRI in plan.doors and connected:
        yield "bayplan is connected to the runtime. `bayplan status` shows what it has decided."
    elif NRI in plan.doors:
        yield "bayplan is installed, and will connect once containerd or CRI-O runs with NRI on."
    if others := " and the ".join(sorted(plan.doors - {NRI})):
        served = []
        if plan.runtime and plan.setup.serves:
            served.append(plan.runtime)
        if podman.installed():
            served.append("Podman")
        if served:
            yield f"bayplan is set up for the {others} in {' and '.join(served)}."
        if not (plan.runtime or served):
            yield "Found no Podman and no running containerd or CRI-O. Install again once there is one."
        elif plan.runtime and not (plan.setup.serves or plan.setup.advice):
            yield (
                f"WARNING: no pod will come through the {others}: {plan.runtime} has CRI turned off, or no "
                "handler for runc or its like. Install again once it has one."
            )
