"""Prints the chart's values.schema.json. The part for the configuration follows from the agent's own schema.

It takes each value in the spelling of the manual, which is stricter than the agent. What depends on several
keys or on the machine is checked on the node.
"""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from agent.doors import installed_doors
from agent.policy import cluster, config, devices, plugins, rlimits, settings, toml_spelling, tuning, values
from agent.topology.machine import MEMORY_TYPES

Schema = dict[str, Any]


def _text(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def _whole(minimum: int, maximum: int = 10**15) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def _either(number: Schema, pattern: str) -> Schema:
    return number | _text(pattern) | {"type": [number["type"], "string"]}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _map(of: Schema, names: str = "") -> Schema:
    return {"type": "object", "additionalProperties": of} | ({"propertyNames": _text(names)} if names else {})


def _table(properties: Mapping[str, Schema], *required: str) -> Schema:
    table = {"type": "object", "additionalProperties": False, "properties": properties}
    return table | ({"required": list(required)} if required else {})


def _named(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


_BOOLEAN, _STRING = {"type": "boolean"}, {"type": "string"}
_SIZE = "[0-9]{1,9}([.][0-9]{1,2})? ?[KMGT]iB?"
_RANGE = "[0-9]{1,4}(-[0-9]{1,4})?"
_HERTZ = "[0-9]+([.][0-9]+)?[kMG]Hz"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_LABEL_KEY = f"([a-z0-9][a-z0-9.-]*/)?{_LABEL}"
_DEVICE = "/dev(/[^/:, ]+)+"
_PLAIN_PATH = "(/[^/:]+)+"
_PATH, _SIZE_OR_ZERO = _text("/.*"), _either(_whole(0, 0), f"0|{_SIZE}")


def _rlimit(kind: str, *, both: bool) -> Schema:
    amount = "[0-9]+|unlimited" + (f"|{_SIZE}" if kind in rlimits.IN_BYTES else "")
    return _either(_whole(-1), f"({amount})(:({amount}))?" if both else amount)


# By parser, for those without parameters.
_VALUES: dict[object, Schema] = {
    values.switch: {"enum": [True, False, "on", "off"]},
    values.name: _text(".*[^ ].*"),
    values.lower_name: _text("[^, ]+"),
    values.seconds: _either(
        {"type": "number", "exclusiveMinimum": 0},
        "([1-9][0-9]{0,4}([.][0-9]+)?|0[.][0-9]{0,2}[1-9])(ms|s|min|h)",
    ),
    values.path: _PATH,
    values.cpus: _text(f"({_RANGE}(, ?{_RANGE})*)?"),
    values.size: _SIZE_OR_ZERO,
    config.SCHEMA["paths"]["run_dir"]: _PATH | {"maxLength": 94},
    config.SCHEMA["paths"]["metrics_file"]: _text("/.*[.]prom"),
    config.SCHEMA["memory"]["reserved_on"]: _map(_SIZE_OR_ZERO, "[0-9]{1,4}"),
    config.SCHEMA["profiles"]["*"]["match"]["labels"]: _map(_STRING) | {"minProperties": 1},
    cluster.SCHEMA["node_name"]: _text("[a-z0-9]([a-z0-9.-]*[a-z0-9])?"),
    devices.parse_path: _text(_DEVICE),
    devices.parse: _list(_text(f"{_DEVICE}(:{_DEVICE})?(:rwm?)?")),
    devices.parse_counts: _map(_whole(1, devices.MOST)),
    rlimits.parse: _table({kind: _rlimit(kind, both=True) for kind in rlimits.TYPES}),
    plugins.parse_requests: _list(_text(f"{plugins.NAME}(/{plugins.NAME}(=[1-9][0-9]?)?)?")),
    plugins.SCHEMA["user"]: _either(_whole(0), "[^ ]+"),
    plugins.SCHEMA["mounts"]: _list(_text(f"{_PLAIN_PATH}(:{_PLAIN_PATH})?(:r[ow])?")),
    plugins.SCHEMA["config"]: {"type": "object"},
    settings.memory_types: _list({"enum": list(MEMORY_TYPES)}) | {"minItems": 1},
    tuning.interrupts: {"enum": [True, False, "on", "off", tuning.HOUSEKEEPING]},
    tuning.wake_latency: _either(_whole(0, 999999), "any|0|[0-9]{1,6}(us|ms)"),
    tuning.governor: _text("[a-z][a-z0-9_-]{0,30}"),
    tuning.frequency: _text(f"{_HERTZ}(-({_HERTZ})?)?|-{_HERTZ}"),
    tuning.realtime: {"anyOf": [{"const": False}, _text("off|(fifo|rr)(:[1-9][0-9]?)?")]},
    tuning.budget: _text("([1-9][0-9]?|100)%"),
    tuning.cgroup_file: _text("[^ ]+"),
    tuning.cgroup_keys: _map(_either(_whole(0), ".*[^ ].*"), "[a-z]{1,20}([.][A-Za-z0-9_]{1,30}){1,4}"),
}


def of_rule(rule: Any) -> Schema:
    """For a part of the agent's schema. A parser that is new raises KeyError."""
    if isinstance(rule, dict):
        if toml_spelling.ANY_NAME in rule:
            return _map(of_rule(rule[toml_spelling.ANY_NAME]))
        return _table({name: of_rule(each) for name, each in rule.items()})
    if not isinstance(rule, partial):
        return _VALUES[rule]
    (argument,) = rule.args
    makers: dict[object, Any] = {
        values.parse_choice: lambda: {"enum": list(argument)},
        values.parse_whole_number: lambda: _whole(argument),
        values.parse_list: lambda: _list(of_rule(argument)),
        rlimits.parse_limit: lambda: _rlimit(argument, both=True),
        rlimits.parse_amount: lambda: _rlimit(argument, both=False),
    }
    return dict(makers[rule.func]())


def _configuration() -> Schema:
    tables = of_rule(config.SCHEMA)["properties"]
    # The name differs for each node. The job's own records and checks depend on the others.
    del tables["cluster"]["properties"]["node_name"]
    for key in "host_root", "run_dir", "state_dir":
        del tables["paths"]["properties"][key]
    profile = tables["profiles"]["additionalProperties"]["properties"]
    return _table(tables | {"profiles": _list(_table({"name": _text("[^ ]+"), **profile}, "name"))})


def _expression() -> Schema:
    def form(operators: list[str], **more: Schema) -> Schema:
        keys = {"key": _text(_LABEL_KEY), "operator": {"enum": operators}, **more}
        return _table(keys, *keys)

    values_list = _list(_text(f"({_LABEL})?")) | {"minItems": 1}
    return {"anyOf": [form(["In", "NotIn"], values=values_list), form(["Exists", "DoesNotExist"])]}


def schema() -> Schema:
    door = "|".join(installed_doors.ALL)
    selector = _table(
        {
            "matchLabels": _named("labels"),
            "matchExpressions": _list(_named("expression")),
        }
    )
    group = {
        "name": _text("[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?"),
        "selector": selector | {"minProperties": 1},
        "config": _named("config"),
    }
    properties = {
        "image": _table(
            {
                "repository": _text("[^ ]+"),
                "tag": _STRING,
                "pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
            }
        ),
        "imagePullSecrets": _list(_table({"name": _STRING}, "name")),
        "nodeSelector": _named("labels"),
        "nodeExpressions": _list(_named("expression")),
        "tolerations": _list({"type": "object"}),
        "door": _text(f"({door})(, ?({door}))*"),
        "required": _BOOLEAN,
        "observe": _BOOLEAN,
        "clusterView": _BOOLEAN,
        "hostFolder": _text("(/[A-Za-z0-9_][A-Za-z0-9_.-]*){2,}"),
        "config": _named("config"),
        "groups": _named("groups"),
        "preview": _table({"config": _named("config"), "groups": _named("groups")}),
        "rollout": _table(
            {
                "nodesAtOnce": _whole(1, 1000),
                "force": _BOOLEAN,
                "riskGpus": _BOOLEAN,
                "priorityClassName": _STRING,
            }
        ),
        "alerts": _table({"enabled": _BOOLEAN, "labels": _named("labels")}),
    }
    definitions = {
        "labels": _map(_text(f"({_LABEL})?"), _LABEL_KEY),
        "expression": _expression(),
        "groups": _list(_table(group, *group)),
        "config": _configuration(),
    }
    # Helm drops a key that is left empty. Then a list or a table means none, and all else is a mistake.
    required = "image", "door", "required", "observe", "clusterView", "hostFolder", "rollout", "alerts"
    # Helm gives `global` to a chart that is a part of another.
    root = _table(properties | {"global": {"type": "object"}}, *required)
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "definitions": definitions}


def text() -> str:
    return json.dumps(schema(), indent=1) + "\n"


if __name__ == "__main__":
    print(text(), end="")
