"""The containers below the CPU map, pool by pool, each with its settings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from agent.cli import terminal
from agent.cli.cpu_map import POOL_STYLES, Owner
from agent.errors import counted
from agent.gen.rpc.bayplan import v1
from agent.policy import quantities, settings
from agent.topology.cpulist import parse

_POOLS = (*settings.PINNED, settings.RESERVED, settings.SHARED, settings.UNTOUCHED)
_MAX_PLAIN = 12  # containers with no settings; more are only counted


class _Section(NamedTuple):
    """One pool in the list."""

    title: Text
    facts: list[str]
    containers: list[v1.Container]
    cpus: str  # where its containers run, unless their lines say otherwise
    cpu_pool: str = ""


def label(container: v1.Container) -> str:
    return f"{container.namespace}/{container.pod}/{container.name}"


def lines(
    status: v1.Status, owners: Mapping[str, Owner], pool_owners: Mapping[str, Owner], console: Console
) -> Iterator[Text]:
    width = console.width
    key_width = max((len(owner.key) for owner in owners.values()), default=0)
    groups = [(section, *_split(section)) for section in _sections(status, pool_owners)]
    lengths = [len(terminal.shown(console, label(each))) for _, listed, _ in groups for each in listed]
    # One very long name must not push the settings of all others to the right.
    name_width = max((length for length in lengths if length <= width // 2), default=0)
    column = name_width + key_width + 5
    for section, listed, others in groups:
        yield Text()
        summary = [counted(len(section.containers), "container"), *section.facts]
        indent = min(len(section.title) + 2, width // 3)
        yield from terminal.flow(section.title, list(map(Text, summary)), indent, width)
        for each in sorted(listed, key=lambda each: owners.get(each.id, Owner("", "")).key):
            key = owners.get(each.id, Owner(" " * key_width, ""))
            head = Text.assemble("  ", key, " ", terminal.shown(console, label(each)))
            yield from terminal.flow(head, list(_words(each, section, console)), column, width)
        if others:
            counts = Counter(each.namespace for each in others).most_common()
            words = [Text(terminal.shown(console, f"{number} in {name}")) for name, number in counts]
            head = Text(f"{' ' * (key_width + 3)}with no settings (--all lists them):", "dim")
            yield from terminal.flow(head, words, key_width + 5, width)


def _sections(status: v1.Status, pool_owners: Mapping[str, Owner]) -> Iterator[_Section]:
    """The members of a named pool that has been removed are in the shared pool's, where they run."""
    pools = status.pools or v1.Pools()
    for pool in _POOLS:
        if pool == settings.SHARED:
            yield from (_of_named_pool(status, named, pool_owners[named.name]) for named in status.cpu_pools)
        containers = [it for it in status.containers if it.pool == pool and it.cpu_pool not in pool_owners]
        cpus = parse(getattr(pools, pool, ""))
        shown = cpus & ~parse(pools.isolated) if pool == settings.EXCLUSIVE else cpus
        if shown or containers:
            title = Text.assemble((pool, f"bold {POOL_STYLES.get(pool, '')}"))
            facts = [_counted_cpus(getattr(pools, pool))] if cpus and pool != settings.EXCLUSIVE else []
            yield _Section(title, facts, containers, getattr(pools, pool, "any"))


def _of_named_pool(status: v1.Status, pool: v1.CpuPool, owner: Owner) -> _Section:
    facts = [_counted_cpus(pool.cpus), f"requested={quantities.show(pool.requested_millicpus)}"]
    if pool.fixed:
        facts.append("fixed" if pool.fixed == pool.cpus else f"fixed={pool.fixed}")
    else:
        facts += [f"{name}={count}" for name, count in (("min", pool.min), ("max", pool.max)) if count]
    if pool.widened:
        facts.append("(widened)")
    members = [each for each in status.containers if each.cpu_pool == pool.name]
    title = Text.assemble((f"{owner.key} pool {pool.name}", owner.style))
    return _Section(title, facts, members, pool.cpus, pool.name)


def _counted_cpus(cpus: str) -> str:
    return f"{counted(parse(cpus).bit_count(), 'CPU')}: {cpus}" if cpus else "no CPUs"


def table(
    containers: Sequence[v1.Container], owners: Mapping[str, Owner], console: Console
) -> Iterator[Text]:
    """Every setting of every container, whole, however wide that is."""
    rows = []
    for each in sorted(containers, key=lambda each: each.pool not in settings.PINNED):
        body = [(it.name, it.requested, _granted(it), it.actual or "-") for it in each.settings]
        body += [(name, each.options[name], value, "") for name, value in _options(each)]
        body += [("device", "", path, "") for path in each.devices]
        body += [("profile", "", each.profile, "")] if each.profile else []
        head = owners.get(each.id, Owner("", "")).key, label(each), each.pool
        for cells in body:
            rows.append(terminal.Row((*head, *cells)))
            head = "", "", ""  # only a container's first row names it
    titles = "", "CONTAINER", "POOL", "SETTING", "REQUESTED", "GRANTED", "ACTUAL"
    for line, style in terminal.aligned(titles, rows):
        yield Text(terminal.shown(console, line), style)


def _granted(setting: v1.Setting) -> str:
    return f"{setting.granted} (by an operator)" if setting.by_operator else setting.granted


def _options(container: v1.Container) -> Iterator[tuple[str, str]]:
    for name, value in sorted(container.options.items()):
        yield name, f"{value} (widened)" if name == "locality" and container.widened else value


def _split(section: _Section) -> tuple[list[v1.Container], list[v1.Container]]:
    """Those to list, and those to count."""
    members = section.containers
    plain = [each for each in members if _is_plain(each, section)]
    if len(plain) <= _MAX_PLAIN:
        return members, []
    return [each for each in members if not _is_plain(each, section)], plain


def _is_plain(container: v1.Container, section: _Section) -> bool:
    return all(name == "request" for name, *_ in _settings(container, section))


def _settings(container: v1.Container, section: _Section) -> Iterator[tuple[str, str, str]]:
    """Names and values, with what the kernel says where that is something else."""
    for each in container.settings:
        actual = each.actual if each.actual != each.granted and each.granted != "any" else ""
        if each.name == "cpus" and not container.exclusive_cpus:
            yield "request", each.requested, ""
            if each.granted == section.cpus and not actual:
                continue
        yield "mems" if each.name == "memory-nodes" else each.name, _granted(each), actual
        if each.by_operator and each.requested:
            yield f"requested-{each.name}", each.requested, ""
    if container.profile:
        yield "profile", container.profile, ""
    for name, value in _options(container):
        if (name, value) != ("cpu-pool", section.cpu_pool):  # the title says that
            yield name, value, ""
    yield from (("device", path, "") for path in container.devices)


def _words(container: v1.Container, section: _Section, console: Console) -> Iterator[Text]:
    for name, value, actual in _settings(container, section):
        yield Text.assemble((terminal.shown(console, f"{name}="), "dim"), terminal.shown(console, value))
        if actual:
            yield Text(terminal.shown(console, f"(actual: {actual})"), "yellow")
