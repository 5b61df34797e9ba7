"""`bayplan config` without an action: each value, and where it comes from."""

import json
from typing import Any, NamedTuple

from agent import config_files
from agent.cli import terminal
from agent.errors import SetupError
from agent.policy import config, config_sources
from agent.policy.config_sources import Entry
from agent.rollout import drop_in
from agent.topology import cpulist

_DEFAULT, _KUBELET = "default", "kubelet"


class Value(NamedTuple):
    key: str
    value: Any
    source: str  # a file, or one of the two above
    chart_values: str  # which of the chart's values has set it, if the file is the chart's


def show(main: str, *, as_json: bool) -> int:
    texts, loaded, error, last_good = config_files.in_force(main)
    if error and last_good is None:
        raise SetupError(error)
    values = _values(texts, loaded)
    if as_json:
        rows = json.loads(json.dumps([row._asdict() for row in values], default=str))  # TOML has dates
        terminal.print_json({"error": error, "files": list(texts), "values": rows})
        return 3 if error else 0
    console = terminal.console()
    if error:
        terminal.say(
            console, f"# The files are wrong, so this is the last good configuration: {error}", "red"
        )
    for key, value, source, chart_values in values:
        line = f"{key} = {config_sources.as_toml(value)}  # {source}" + (chart_values and f", {chart_values}")
        terminal.say(console, line, "dim" if source == _DEFAULT else "")
    return 3 if error else 0


def _values(texts: dict[str, str], loaded: config.Config) -> list[Value]:
    entries = config_sources.of_files(texts)
    if loaded.cpu.reserved is None and (reserved := config_files.complete(loaded, loaded.paths).cpu.reserved):
        entries["cpu", "reserved"] = Entry(cpulist.render(reserved), _KUBELET)
    for key, default in config_sources.defaults():
        entries.setdefault(key, Entry(default, _DEFAULT))
    tables = list(config.SCHEMA)
    return [
        Value(config_sources.dotted(key), value, source, drop_in.source_of(key, texts.get(source, "")))
        # Only by table, since the order of the profiles counts.
        for key, (value, source) in sorted(entries.items(), key=lambda item: tables.index(item[0][0]))
    ]
