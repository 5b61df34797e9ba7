"""`bayplan config` and `bayplan config check`."""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console

from agent import config_files
from agent.cli import config_values, terminal
from agent.doctor import config_effects, snapshot
from agent.doctor.config_effects import Effect
from agent.doctor.findings import short_list
from agent.engine.dry_run import Outcome
from agent.errors import SetupError, counted
from agent.policy import config
from agent.topology import cpulist

_HEADINGS = {
    config_effects.AT_ONCE: "Takes effect at once:",
    config_effects.AT_RESTART: "Takes effect at the container's next restart:",
    config_effects.REFUSED: "Would be refused at the next restart:",
    config_effects.ON_RESERVED: "Stays on reserved CPUs until its restart, or `bayplan repin POD`:",
}


class CpuPool(NamedTuple):
    name: str
    cpus: str  # those that it has before any container restarts


class Result(NamedTuple):
    valid: bool
    error: str = ""
    files: tuple[str, ...] = ()
    in_force: bool = False
    reserved: str = ""
    shared: str = ""
    cpu_pools: tuple[CpuPool, ...] = ()
    containers: int = 0  # how many were checked
    effects: tuple[Effect, ...] = ()
    warnings: tuple[str, ...] = ()


def declare(parser: ArgumentParser) -> None:
    summary = "validate the configuration, and show which running containers it would affect"
    parser.add_argument("--json", action="store_true", help="print JSON instead of lines")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    check = actions.add_parser("check", help=summary, description=summary)
    check.add_argument("file", nargs="?", default="", metavar="FILE", help="a candidate for the main file")
    check.add_argument("--config", default=SUPPRESS, metavar="FILE", help=f"default: {config_files.DEFAULT}")
    check.add_argument(
        "--json", action="store_true", default=SUPPRESS, help="print JSON instead of sentences"
    )


def run(arguments: Namespace) -> int:
    main = os.path.abspath(arguments.config)
    if not arguments.action:
        return config_values.show(main, as_json=arguments.json)
    result = _check(main, arguments.file)
    if arguments.json:
        lists = {name: [row._asdict() for row in getattr(result, name)] for name in ("cpu_pools", "effects")}
        terminal.print_json(result._asdict() | lists)
    else:
        _show(result, terminal.console())
    needs_attention = any(effect.kind in config_effects.NEED_ATTENTION for effect in result.effects)
    return 3 if needs_attention or not result.valid else 0


def _check(main: str, candidate: str) -> Result:
    if candidate and not os.path.exists(candidate):
        raise SetupError(f"there is no {candidate}; name a TOML file, or none to check the node's own")
    try:
        texts = config_files.read(main, candidate)
        loaded = config_files.check_on_node(texts)
    except SetupError as error:
        return Result(False, str(error))
    now = snapshot.take(main)
    outcome = snapshot.dry_run(now).restart_all(loaded)

    warnings = [f"no container was checked: {now.unreachable}"] if now.unreachable else []
    if now.listing.unreadable:
        warnings.append(
            f"the runtime shows no spec for {short_list(now.listing.unreadable)}, so those were not checked"
        )
    if now.listing.containers and not now.ledger.node_state.synchronized:
        warnings.append("bayplan has not served this node yet, so `at once` means when it does")
    if loaded.agent.mode == "observe":
        warnings.append("in observe mode nothing moves, and containers start without their settings")
    warnings += _short_pools(outcome)
    before = now.config.paths if now.last_good is None else config.parse(now.last_good).paths
    moved = [f"paths.{key}" for key in before._fields if getattr(before, key) != getattr(loaded.paths, key)]
    if moved:
        warnings.append(
            f"a change of {short_list(moved, 6)} needs `bayplan install`: until then, the units and the "
            "commands go by different paths"
        )
    return Result(
        valid=True,
        files=tuple(texts),
        in_force=now.last_good is not None and config.parse(now.last_good) == loaded,
        reserved=cpulist.render(outcome.pools.reserved),
        shared=cpulist.render(outcome.shared),
        cpu_pools=tuple(CpuPool(name, cpulist.render(cpus)) for name, cpus in outcome.named_pools.items()),
        containers=len(outcome.predictions),
        effects=tuple(config_effects.of(outcome, now.actual, now.ledger.named_pools.rows)),
        warnings=tuple(warnings),
    )


def _short_pools(outcome: Outcome) -> Iterator[str]:
    for name, cpus in outcome.named_pools.items():
        if cpus.bit_count() < (least := outcome.pools.named[name].least):
            yield (
                f"pool {name} gets {counted(cpus.bit_count(), 'CPU')} in place of {least}, until the others "
                "are online, and neither pinned nor requested by shared containers"
            )


def _show(result: Result, console: Console) -> None:
    if not result.valid:
        terminal.say(console, f"invalid: {result.error}", "red")
        return
    state = "valid, and in force already" if result.in_force else "valid"
    terminal.say(console, f"{state}: {', '.join(result.files) or 'no file, so the defaults'}")
    terminal.say(console, f"reserved CPUs: {result.reserved or 'none'}; shared pool: {result.shared}")
    for pool in result.cpu_pools:
        terminal.say(console, f"pool {pool.name}: {pool.cpus or 'no CPUs'}")
    for kind, heading in _HEADINGS.items():
        if rows := [effect for effect in result.effects if effect.kind == kind]:
            console.print()
            terminal.say(console, heading, "bold")
        for row in rows:
            terminal.say(console, f"  {row.label}: {row.message}")
    if result.containers and not result.effects:
        terminal.say(console, f"{counted(result.containers, 'container')} checked, and none is affected")
    for warning in result.warnings:
        terminal.say(console, f"warning: {warning}", "yellow")
