"""Profiles that apply without an annotation."""

import pytest

from agent.errors import Refusal
from tests.fakes.pure_node import PureNode, asking, pod

PROFILES = """
[profiles.management]
match = { namespaces = ["kube-*"] }
cpus = "reserved"
[profiles.fast]
namespaces = ["ran", "kube-system"]
match = { labels = { tier = "fast*" }, runtime_handlers = ["perf"] }
cores = "whole"
"""


@pytest.mark.parametrize(
    ("namespace", "labels", "handler", "expected"),
    [
        ("kube-system", {}, "", "management"),
        ("kube-system", {"tier": "fast"}, "perf", "management"),
        ("ran", {"tier": "fastest", "app": "du"}, "perf", "fast"),
        ("ran", {"tier": "fast"}, "", ""),
        ("ran", {}, "perf", ""),
        ("default", {"tier": "fast"}, "perf", ""),
    ],
)
def test_the_first_profile_that_matches_and_is_open_applies(namespace, labels, handler, expected):
    request = PureNode(toml=PROFILES).request(namespace=namespace, labels=labels, runtime_handler=handler)
    assert request.profile == expected


def test_management_pods_run_on_the_reserved_cpus_unless_they_ask_otherwise():
    node = PureNode(toml='cpu.reserved = "0-1"\n' + PROFILES)
    assert node.cpuset(node.create(2, pod("dns", namespace="kube-system"))) == "0-1"
    assert node.create(2, pod("other", asking(profile="fast"), namespace="kube-system")).cpus


def test_management_pods_start_on_a_node_without_reserved_cpus():
    node = PureNode(toml=PROFILES)
    grant = node.create(2, pod("dns", namespace="kube-system"))
    assert (node.cpuset(grant), "set cpu.reserved" in grant.notes[0]) == ("0-15", True)


def test_a_profile_that_matches_some_namespaces_cannot_be_named_from_others():
    with pytest.raises(Refusal, match="not open to namespace 'tenant'"):
        PureNode(toml=PROFILES).request(asking(profile="management"), namespace="tenant")
