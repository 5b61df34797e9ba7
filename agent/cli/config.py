"""`bayplan config check`."""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import NamedTuple

from rich.console import Console

from agent import config_files
from agent.cli import terminal
from agent.doctor import config_effects, snapshot
from agent.doctor.config_effects import Effect
from agent.doctor.findings import short_list
from agent.engine.dry_run import Stage
from agent.errors import SetupError, counted
from agent.policy import config
from agent.topology import cpulist

_HEADINGS = {
    config_effects.AT_ONCE: "Takes effect at once:",
    config_effects.AT_RESTART: "Takes effect at the container's next restart:",
    config_effects.REFUSED: "Would be refused at the next restart:",
    config_effects.ON_RESERVED: "Stays on reserved CPUs until its restart, or `bayplan repin POD`:",
}


class Verdict(NamedTuple):
    valid: bool
    error: str = ""
    files: tuple[str, ...] = ()
    in_force: bool = False
    reserved: str = ""
    shared: str = ""
    containers: int = 0  # how many were checked
    effects: tuple[Effect, ...] = ()
    warnings: tuple[str, ...] = ()


def declare(parser: ArgumentParser) -> None:
    summary = "validate the configuration, and show which running containers it would affect"
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    check = actions.add_parser("check", help=summary, description=summary)
    check.add_argument("file", nargs="?", default="", metavar="FILE", help="a candidate for the main file")
    check.add_argument("--config", default=SUPPRESS, metavar="FILE", help=f"default: {config_files.DEFAULT}")
    check.add_argument("--json", action="store_true", help="print JSON instead of sentences")


def run(arguments: Namespace) -> int:
    verdict = _judge(os.path.abspath(arguments.config), arguments.file)
    if arguments.json:
        terminal.print_json(verdict._asdict() | {"effects": [it._asdict() for it in verdict.effects]})
    else:
        _show(verdict, Console(highlight=False))
    grave = any(
        effect.kind in (config_effects.REFUSED, config_effects.ON_RESERVED) for effect in verdict.effects
    )
    return 3 if grave or not verdict.valid else 0


def _judge(main: str, candidate: str) -> Verdict:
    if candidate and not os.path.exists(candidate):
        raise SetupError(f"there is no {candidate}; name a TOML file, or none to check the node's own")
    try:
        texts = config_files.read(main, candidate)
        loaded = config_files.check(texts)
    except SetupError as error:
        return Verdict(False, str(error))
    now = snapshot.take(main)
    rehearsal = Stage(now).play(loaded)

    warnings = [f"no container was checked: {now.unreachable}"] if now.unreachable else []
    if now.listing.unreadable:
        warnings.append(
            f"the runtime shows no spec for {short_list(now.listing.unreadable)}, so those were not checked"
        )
    if now.listing.containers and not now.ledger.node_state.synchronized:
        warnings.append("bayplan has not served this node yet, so `at once` means when it does")
    if loaded.agent.mode == "observe":
        warnings.append("in observe mode nothing moves, and containers start without their settings")
    before = now.config.paths if now.applied is None else config.parse(now.applied).paths
    if moved := [
        f"paths.{key}" for key in before._fields if getattr(before, key) != getattr(loaded.paths, key)
    ]:
        warnings.append(
            f"a change of {short_list(moved, 6)} needs `bayplan install`: until then, the units and the "
            "commands go by different paths"
        )
    return Verdict(
        valid=True,
        files=tuple(texts),
        in_force=now.applied is not None and config.parse(now.applied) == loaded,
        reserved=cpulist.render(rehearsal.pools.reserved),
        shared=cpulist.render(rehearsal.shared),
        containers=len(rehearsal.fates),
        effects=tuple(config_effects.of(rehearsal, now.actual)),
        warnings=tuple(warnings),
    )


def _show(verdict: Verdict, console: Console) -> None:
    if not verdict.valid:
        terminal.say(console, f"invalid: {verdict.error}", "red")
        return
    state = "valid, and in force already" if verdict.in_force else "valid"
    terminal.say(console, f"{state}: {', '.join(verdict.files) or 'no file, so the defaults'}")
    terminal.say(console, f"reserved CPUs: {verdict.reserved or 'none'}; shared pool: {verdict.shared}")
    for kind, heading in _HEADINGS.items():
        if rows := [effect for effect in verdict.effects if effect.kind == kind]:
            console.print()
            terminal.say(console, heading, "bold")
        for row in rows:
            terminal.say(console, f"  {row.namespace}/{row.pod}/{row.container}: {row.message}")
    if verdict.containers and not verdict.effects:
        terminal.say(console, f"{counted(verdict.containers, 'container')} checked, and none is affected")
    for warning in verdict.warnings:
        terminal.say(console, f"warning: {warning}", "yellow")
