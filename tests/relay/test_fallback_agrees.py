"""Outside the essential namespaces, the fallback passes only what the agent would leave shared and plain."""

import random
from contextlib import closing

import pytest

from agent.doors.nri import translate
from agent.errors import Refusal
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from agent.policy import annotations, config, resolve
from agent.policy.request import Request
from agent.workload import Runtime
from tests.fakes.host import DirectRuntime, Host
from tests.fakes.pure_node import FakeHost
from tests.relay.helpers import container, event, resources

CONFIG = """
[cpu]
pin = "{}"
allow = ["isolated", "reserved", "untouched", "plus-shared"]
[rlimits.default]
core = 7
[profiles.named]
cpus = "exclusive"
[profiles.local]
locality = "socket"
match.labels.tier = "slow"
[profiles.by-label]
plus_shared = true
namespaces = ["shop"]
match.labels.tier = "f*"
[profiles.by-handler]
rlimits = {{ core = 9 }}
match = {{ namespaces = ["ran-[0-9]"], runtime_handlers = ["k?ta"] }}
[profiles.by-annotation]
cpus = "untouched"
match.annotations."example.org/site" = "a*"
"""
RUNTIMES = Runtime("containerd", "2.3.0"), Runtime("cri-o", "1.37.0")
CGROUPS = (
    "kubepods-pod1.slice",
    "/kubepods/pod1",
    "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1.slice",
    "kubepods-burstable-pod1.slice",
    "/kubepods/besteffort/pod1",
)
CPUS = 0, 0.001, 0.5, 0.999, 1, 1.001, 1.5, 2, 256
KEYS = (
    *sorted(annotations.KEYS),
    *("misspelt.bayplan", "memory.high.memory-qos.nri.io", "class.memory-qos.nri.io", "example.org/site"),
)
SCOPES = "", "", "/pod", "/app", "/container.app", "/container.other", "/other", "/", " /pod"
VALUES = "true", "false", "on", "off", "disable", "enable", "exclusive", "named", "a1", "1G", "nonsense"
# Random keys and values seldom make a valid request, and only a valid one runs and can be resized.
VALID = (
    {"cpus.bayplan": "exclusive"},
    {"plus-shared.bayplan": "on"},
    {"profile.bayplan": "named"},
    {"profile.bayplan": "local"},
    {"locality.bayplan": "cache"},
    {"prefer-shared-cpus.resource-policy.nri.io": "false"},
)


def random_pod(chance):
    given = dict(chance.choice(VALID)) if chance.random() < 0.2 else {}
    for _ in range(chance.randrange(3)):
        spell = chance.choice([str, str, str.upper, " {} ".format])
        given[spell(chance.choice(KEYS) + chance.choice(SCOPES))] = chance.choice(VALUES)
    return nri.Pod(
        id="p1",
        namespace=chance.choice(["shop", "ran-1", "ran-x"]),
        annotations=given,
        labels=chance.choice([{}, {"tier": "slow"}, {"tier": "fast"}]),
        runtime_handler=chance.choice(["", "runc", "kata"]),
        linux={"cgroup_parent": chance.choice(CGROUPS)},
    )


class Node:
    """The fallback file as the agent writes it, and the policy under the same configuration."""

    def __init__(self, folder, toml):
        host = Host(folder)
        host.configure(toml)
        with closing(DirectRuntime(host)) as agent:
            agent.accept()
        self.config = config.parse({"config.toml": toml})
        self._fallback = Fallback([str(host.run)], pytest.fail)

    def passes(self, kind, *parts):
        return self._fallback.answer(kind, event(*parts))[0] == protocol.OK

    def request(self, pod, cpus, runtime):
        """None if the agent would refuse it."""
        found, host = translate.container(container(cpus=cpus), translate.pod(pod)), FakeHost()
        try:
            return resolve.resolve(found, self.config, runtime, host, locator=host)
        except Refusal:
            return None


@pytest.fixture(params=["guaranteed", "opt-in"])
def node(request, home):
    return Node(home, CONFIG.format(request.param))


def without_locality(request):
    origins = {name: origin for name, origin in request.origins.items() if name != "locality"}
    scoped = tuple(name for name in request.container_scoped if name != "locality")
    profile = "" if request.profile == "local" else request.profile
    return request._replace(locality="machine", origins=origins, container_scoped=scoped, profile=profile)


def test_a_creation_that_passes_would_be_shared_and_have_no_setting_but_locality(node):
    chance, passed, local = random.Random(1), 0, 0
    for _ in range(1500):
        pod, cpus = random_pod(chance), chance.choice(CPUS)
        if not node.passes(protocol.CREATE, pod, container(cpus=cpus)):
            continue
        passed += 1
        request = node.request(pod, cpus, chance.choice(RUNTIMES))
        if not request and any("locality" in key.lower() for key in pod.annotations):
            continue  # its value is wrong, which the agent lists as a problem when it is back
        assert request and request.pool == "shared", (pod, cpus)
        plain = Request(request.size, request.guaranteed, request.wants, rlimits=node.config.rlimits.default)
        local += request.is_local
        assert without_locality(request)._replace(notes=()) == plain, (pod, cpus)
    assert passed > 250 and local > 50


def test_a_resize_that_passes_would_not_pin_a_shared_container(node):
    chance, passed = random.Random(2), 0
    for _ in range(1500):
        pod, runtime = random_pod(chance), chance.choice(RUNTIMES)
        old_cpus, new_cpus = chance.choice(CPUS), chance.choice(CPUS[1:])
        before = node.request(pod, old_cpus, runtime)
        if not before or before.pinned:  # the fallback file lists the pinned ones by their ids
            continue
        if node.passes(protocol.UPDATE, pod, container(cpus=old_cpus), resources(new_cpus)):
            passed += 1
            after = node.request(pod, new_cpus, runtime)
            assert not (after and after.pinned), (pod, old_cpus, new_cpus)
    assert passed > 250
