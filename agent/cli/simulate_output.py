"""A simulation's report, for a person at a terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console

from agent.cli import terminal
from agent.errors import counted
from agent.policy import quantities
from agent.simulate import kubelet, pods
from agent.simulate.report import Container, Report

_STYLES = {kubelet.REFUSED: "red", kubelet.WAITING: "yellow", kubelet.COMPLETED: "dim"}


def show(report: Report, console: Console, *, explain: bool) -> None:
    terminal.table(
        console, ("POD", "QOS", "CONTAINER", "CPU", "POOL", "CPUS", "MEMS", "SETTINGS"), _rows(report)
    )
    console.print()
    facts = [(f"node {node.id}", node.cpus or "no CPUs") for node in report.nodes]
    facts += [(pool, cpus) for pool, cpus in report.pools.items() if cpus and pool != "online"]
    facts += [(f"pool {pool.name}", pool.cpus or "no CPUs") for pool in report.cpu_pools]
    terminal.facts(console, facts)
    console.print()
    if explain:
        _explain(report, console)
    for style, line in _remarks(report):
        terminal.say(console, line, style)
    terminal.say(console, _summary(report), "bold")


def _explain(report: Report, console: Console) -> None:
    for pod in report.pods:
        for each in (each for each in pod.containers if each.reasons):
            terminal.say(console, f"{pod.namespace}/{pod.name}/{each.name}", "bold")
            for reason in each.reasons:
                terminal.say(console, f"  {reason}")
            console.print()


def _rows(report: Report) -> Iterator[terminal.Row]:
    for pod in report.pods:
        for each in pod.containers:
            name = each.name if each.role == pods.APP else f"{each.name} ({each.role})"
            request = quantities.show(each.millicpus) if each.millicpus else "-"
            got = [each.pool, each.cpus or "any", each.mems or "any"] if each.pool else [each.state, "-", "-"]
            cells = [f"{pod.namespace}/{pod.name}", pod.qos, name, request, *got, _settings(each)]
            yield terminal.Row(cells, _STYLES.get(each.state, ""))


def _settings(each: Container) -> str:
    words = [f"profile {each.profile}"] if each.profile else []
    if each.cpu_pool:
        words.append(f"cpu-pool {each.cpu_pool}")
    if each.locality:
        words.append(f"locality {each.locality}{' (widened)' if each.widened else ''}")
    words += [f"{name} {value}" for name, value in each.tuning.items()]
    return ", ".join([*words, *(f"{kind}={limit}" for kind, limit in each.rlimits.items()), *each.devices])


def _remarks(report: Report) -> Iterator[tuple[str, str]]:
    notes: dict[str, list[str]] = {}
    refusals: dict[str, list[str]] = {}
    for pod in report.pods:
        for each in pod.containers:
            label = f"{pod.namespace}/{pod.name}/{each.name}"
            for note in each.notes:
                notes.setdefault(note, []).append(label)
            if each.refusal:
                refusals.setdefault(each.refusal, []).append(label)
    if report.skipped:
        yield "dim", "skipped: " + ", ".join(f"{number} {kind}" for kind, number in report.skipped.items())
    for warning in report.warnings:
        yield "yellow", f"warning: {warning}"
    # Replicas mostly get the same note or refusal, which is printed once.
    for style, title, remarks in ("yellow", "note", notes), ("red", "refused", refusals):
        for text, (first, *others) in remarks.items():
            more = f" and {len(others)} more" if others else ""
            yield style, f"{title}: {first}{more}: {text}"


def _summary(report: Report) -> str:
    states = Counter(each.state for pod in report.pods for each in pod.containers)
    counts = ", ".join(f"{states[state]} {state}" for state in (kubelet.RUNNING, *_STYLES) if states[state])
    return f"{counted(len(report.pods), 'pod')}, {counted(states.total(), 'container')}: {counts}"
