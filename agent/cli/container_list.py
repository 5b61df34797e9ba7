"""The containers below the CPU map, pool by pool, each with its settings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from agent.cli import terminal
from agent.cli.cpu_map import POOL_STYLES, Owner
from agent.errors import counted
from agent.gen.rpc.bayplan import v1
from agent.policy import settings
from agent.topology.cpulist import parse

_POOLS = (*settings.PINNED, settings.RESERVED, settings.SHARED, settings.UNTOUCHED)
_MAX_PLAIN = 12  # containers with no settings; more are only counted


def label(container: v1.Container) -> str:
    return f"{container.namespace}/{container.pod}/{container.name}"


def lines(status: v1.Status, owners: Mapping[str, Owner], console: Console) -> Iterator[Text]:
    pools, width = status.pools or v1.Pools(), console.width
    key_width = max((len(owner.key) for owner in owners.values()), default=0)
    groups = {
        pool: _split([each for each in status.containers if each.pool == pool], pools) for pool in _POOLS
    }
    lengths = [len(terminal.shown(console, label(each))) for listed, _ in groups.values() for each in listed]
    # One very long name must not push the settings of all others to the right.
    name_width = max((length for length in lengths if length <= width // 2), default=0)
    column = name_width + key_width + 5
    for pool, (listed, others) in groups.items():
        cpus = parse(getattr(pools, pool, ""))
        shown = cpus & ~parse(pools.isolated) if pool == settings.EXCLUSIVE else cpus
        if not (shown or listed or others):
            continue
        yield Text()
        title = Text.assemble((pool, f"bold {POOL_STYLES.get(pool, '')}"))
        summary = [counted(len(listed) + len(others), "container")]
        if cpus and pool != settings.EXCLUSIVE:
            summary.append(f"{counted(cpus.bit_count(), 'CPU')}: {getattr(pools, pool)}")
        yield from terminal.flow(title, list(map(Text, summary)), len(title) + 2, width)
        for each in sorted(listed, key=lambda each: owners.get(each.id, Owner("", "")).key):
            key = owners.get(each.id, Owner(" " * key_width, ""))
            head = Text.assemble("  ", key, " ", terminal.shown(console, label(each)))
            yield from terminal.flow(head, list(_words(each, pools, console)), column, width)
        if others:
            counts = Counter(each.namespace for each in others).most_common()
            words = [Text(terminal.shown(console, f"{number} in {name}")) for name, number in counts]
            head = Text(f"{' ' * (key_width + 3)}with no settings (--all lists them):", "dim")
            yield from terminal.flow(head, words, key_width + 5, width)


def table(
    containers: Sequence[v1.Container], owners: Mapping[str, Owner], console: Console
) -> Iterator[Text]:
    """Every setting of every container, whole, however wide that is."""
    rows = []
    for each in sorted(containers, key=lambda each: each.pool not in settings.PINNED):
        body = [(it.name, it.requested, _granted(it), it.actual or "-") for it in each.settings]
        body += [(name, value, value, "") for name, value in sorted(each.options.items())]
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


def _split(members: list[v1.Container], pools: v1.Pools) -> tuple[list[v1.Container], list[v1.Container]]:
    """Those to list, and those to count."""
    plain = [each for each in members if _is_plain(each, pools)]
    if len(plain) <= _MAX_PLAIN:
        return members, []
    return [each for each in members if not _is_plain(each, pools)], plain


def _is_plain(container: v1.Container, pools: v1.Pools) -> bool:
    return all(name == "request" for name, *_ in _settings(container, pools))


def _settings(container: v1.Container, pools: v1.Pools) -> Iterator[tuple[str, str, str]]:
    """Names and values, with what the kernel says where that is something else."""
    for each in container.settings:
        actual = each.actual if each.actual != each.granted and each.granted != "any" else ""
        if each.name == "cpus" and not container.exclusive_cpus:
            yield "request", each.requested, ""
            if each.granted == getattr(pools, container.pool, "any") and not actual:
                continue
        yield "mems" if each.name == "memory-nodes" else each.name, _granted(each), actual
        if each.by_operator and each.requested:
            yield f"requested-{each.name}", each.requested, ""
    if container.profile:
        yield "profile", container.profile, ""
    yield from ((name, value, "") for name, value in sorted(container.options.items()))
    yield from (("device", path, "") for path in container.devices)


def _words(container: v1.Container, pools: v1.Pools, console: Console) -> Iterator[Text]:
    for name, value, actual in _settings(container, pools):
        yield Text.assemble((terminal.shown(console, f"{name}="), "dim"), terminal.shown(console, value))
        if actual:
            yield Text(terminal.shown(console, f"(actual: {actual})"), "yellow")
