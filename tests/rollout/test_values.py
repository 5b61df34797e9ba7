"""From the chart's values to the configuration in force."""

import json
import re
import tomllib

import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from agent.cluster import health
from agent.errors import SetupError
from agent.policy import config
from agent.rollout import drop_in, job
from deploy import values_schema
from testnode import downloads, helm, host
from tests import manual


def rendered(values, *options):
    if reason := host.unsupported():
        pytest.skip(reason)
    text = helm.run(downloads.kubernetes(), "template", helm.RELEASE, helm.CHART, *options, values=values)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def spec_of(values):
    pod = rendered(values)["DaemonSet", "bayplan-apply"]["spec"]["template"]["spec"]
    return json.loads(pod["containers"][0]["env"][0]["value"])


def parsed(*tables):
    return config.parse({"chart": drop_in.render("r", [("config", table) for table in tables])})


def test_the_schema_and_the_version_in_the_chart_are_up_to_date():
    assert (helm.CHART / "values.schema.json").read_text() == values_schema.text(), "run `make schema`"
    chart = yaml.safe_load((helm.CHART / "Chart.yaml").read_text())
    version = tomllib.loads((host.CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert (chart["version"], chart["appVersion"]) == (version, version)


@pytest.mark.parametrize(
    ("values", "why"),
    [
        ("config: {cpu: {reserve: '0'}}", "'reserve' not allowed"),
        ("config: {cpu: {reserved: 2}}", "/config/cpu/reserved"),
        ("config: {memory: {reserved: 64M}}", "/config/memory/reserved"),
        ("config: {profiles: {dpdk: {numa: none}}}", "want array"),
        ("config: {profiles: [{name: a}, {name: A}]}", "two entries named A"),
        ("groups: [{name: a, selector: {}, config: {}}]", "/groups/0/selector"),
        ("preview: {config: {tuning: {allow: [interupts]}}}", "/preview/config/tuning/allow/0"),
        ("door: wraper", "/door"),
        ("{door: wrapper, required: true}", "add nri to door"),
        ("observe: 'no'", "/observe"),
        (
            json.dumps({"config": {"devices": {"allow": ["/dev/" + "x" * 100] * 1000}}}),
            "shorten it to 100000",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_rejected_before_anything_is_sent(values, why):
    with pytest.raises(host.NodeError, match=re.escape(why)):
        rendered(values)


def test_keys_that_are_left_empty_mean_none():
    empty = "config:\ngroups:\npreview:\ntolerations:\nnodeExpressions:\nimagePullSecrets:\n"
    assert spec_of(empty) == spec_of({})
    pod = rendered(empty)["DaemonSet", "bayplan-apply"]["spec"]["template"]["spec"]
    assert [each["key"] for each in pod["tolerations"]] == [job.STARTUP_TAINT, health.TAINT["key"]]


def as_values(table):
    profiles = [{"name": name} | keys for name, keys in table.get("profiles", {}).items()]
    return table | {"profiles": profiles}


def test_each_configuration_of_the_manual_means_the_same_as_values():
    pages = sorted((host.CHECKOUT / "docs").glob("*.md"))
    texts = [text for page in pages for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)]
    texts = [text for text in texts if tomllib.loads(text).keys() <= config.SCHEMA.keys()]
    groups = [
        {
            "name": f"g{number}",
            "selector": {"matchLabels": {"a": "b"}},
            "config": as_values(tomllib.loads(text)),
        }
        for number, text in enumerate(texts)
    ]
    assert len(texts) > 10
    for text, group in zip(texts, spec_of({"groups": groups})["groups"], strict=True):
        expected, found = config.parse({"manual": text}), parsed(group["config"])
        assert comparable(found) == comparable(expected)


def comparable(loaded):
    """The order of the profiles counts, and that of the keys in a plugin's table does not."""
    plugins = {name: each._replace(config=json.loads(each.config)) for name, each in loaded.plugins.items()}
    return loaded._replace(plugins=plugins, profiles=list(loaded.profiles.items()))


@pytest.mark.parametrize("title", ["Configuration", "Previewing a change"])
def test_the_manuals_values_are_valid(title):
    spec = spec_of(manual.blocks("chart.md", "yaml")[title])
    assert parsed(spec["config"], *(group["config"] for group in spec["groups"])).cpu.min_shared > 1


def accepted_by(schema):
    """Strategies for the few forms that the schema has."""
    if "anyOf" in schema:
        return st.one_of(*map(accepted_by, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return st.sampled_from(schema.get("enum") or [schema["const"]])
    names = schema.get("propertyNames", {}).get("pattern", "[a-z]{1,5}")
    rest = schema.get("additionalProperties", {"type": "boolean"})
    kinds = {
        "boolean": st.booleans,
        "number": lambda: st.floats(0.001, 1000),
        "integer": lambda: st.integers(schema["minimum"], schema["maximum"]),
        "string": lambda: st.from_regex(schema.get("pattern", "[a-z]*"), fullmatch=True, alphabet=ASCII),
        "array": lambda: st.lists(
            accepted_by(schema["items"]), min_size=schema.get("minItems", 0), max_size=1
        ),
        "object": lambda: (
            st.dictionaries(st.from_regex(names, fullmatch=True), accepted_by(rest), min_size=1, max_size=1)
            if rest
            else st.fixed_dictionaries(
                {}, optional={k: accepted_by(v) for k, v in schema["properties"].items()}
            )
        ),
    }
    return st.one_of(kinds[kind]() for kind in re.findall(r"\w+", str(schema["type"])))


ASCII = st.characters(min_codepoint=32, max_codepoint=126)
# A pattern cannot compare numbers, nor see every odd path.
BEYOND_A_SCHEMA = "above its hard|rising range|use a frequency|no plain|is not a value|count from 1"


def parsers(schema):
    for rule in schema.values():
        yield from parsers(rule) if isinstance(rule, dict) else [rule]


RULES = {str(values_schema.of_rule(rule)): rule for rule in parsers(config.SCHEMA)}


@pytest.mark.parametrize("rule", RULES.values())
@settings(
    derandomize=True,
    max_examples=15,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_the_agent_takes_what_the_schema_takes(rule, data):
    try:
        rule(data.draw(accepted_by(values_schema.of_rule(rule))))
    except ValueError as error:
        assert re.search(BEYOND_A_SCHEMA, str(error))


def test_a_later_group_overrides_key_by_key_and_its_profiles_are_tried_first():
    common = {
        "cpu": {"reserved": "0", "allow": ["reserved"]},
        "profiles": [{"name": "z", "rlimits": {"core": 0}, "smt": False}, {"name": "all", "match": {}}],
    }
    group = {"cpu": {"allow": []}, "profiles": [{"name": "my.gpu", "match": {"labels": {"a.b/c": '"é"\n'}}}]}
    loaded = parsed(common, group, {"profiles": [{"name": "z", "rlimits": {"nice": 1}}]})
    assert (loaded.cpu.reserved, loaded.cpu.allow, list(loaded.profiles)) == (1, (), ["z", "my.gpu", "all"])
    assert loaded.profiles["z"].settings == {"rlimits": {"nice": (1, 1)}, "smt": False}
    assert (loaded.profiles["all"].match, loaded.profiles["my.gpu"].match.labels) == (
        config.Match(),
        {"a.b/c": '"é"\n'},
    )
    with pytest.raises(SetupError, match="config: cpu is a table"):
        parsed({"cpu": 1})


def test_only_the_roles_that_the_values_need_are_made_and_the_alerts_fit_the_cluster():
    plain = rendered({"config": {"cluster": {"taint": "off"}}})
    wanted = {"taint": True, "evict_after_seconds": "5min", "notifications": True}
    group = {"name": "a", "selector": {"matchLabels": {"a": "b"}}, "config": {"cluster": wanted}}
    full = rendered({"groups": [group]}, "--api-versions=monitoring.coreos.com/v1")
    added = {
        name
        for kind, name in full.keys() - plain.keys()
        if kind in ("ClusterRole", "CustomResourceDefinition")
    }
    assert added > {"bayplan-taint", "bayplan-eviction", "bayplannotifications.cluster.bayplan"}
    rules = yaml.safe_load((host.CHECKOUT / "deploy/prometheus/alerts.yaml").read_text())
    assert full["PrometheusRule", "bayplan-alerts"]["spec"] == rules
    assert yaml.safe_load(plain["ConfigMap", "bayplan-alerts"]["data"]["bayplan.yaml"]) == rules
