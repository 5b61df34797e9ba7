"""The engine is told what a kubelet would tell it, in the same order."""

import json

import pytest

from agent.doors.nri import translate
from agent.simulate import messages
from agent.workload import Size
from tests.simulate.helpers import container, pod, read, sidecar

GIB = 1 << 30
WHOLE = {"cpu": 2, "memory": "1Gi"}


def spec_of(*objects):
    return read(json.dumps(objects)).pods[0]


def sized(**resources):
    return container(resources=resources)


CLASSES = {
    "limits alone": (pod(container(cpu=2)), "Guaranteed"),
    "equal, spelt apart": (
        pod(sized(limits=WHOLE, requests={"cpu": "2000m", "memory": "1024Mi"})),
        "Guaranteed",
    ),
    "debugged": (pod(container(cpu=2), ephemeralContainers=[container("debug")]), "Guaranteed"),
    "pod-level limits": (pod(container(), resources={"limits": WHOLE}), "Guaranteed"),
    "pod-level above the requests": (pod(container(cpu=1), resources={"limits": WHOLE}), "Burstable"),
    "bare init container": (pod(container(cpu=2), initContainers=[container("init")]), "Burstable"),
    "no memory": (pod(sized(limits={"cpu": 2})), "Burstable"),
    "requests alone": (pod(sized(requests=WHOLE)), "Burstable"),
    "zero request": (pod(sized(limits=WHOLE, requests={"cpu": 0})), "Burstable"),
    "zeros": (pod(sized(limits={"cpu": 0, "memory": 0})), "BestEffort"),
    "storage and overhead": (pod(sized(limits={"ephemeral-storage": "1Gi"}), overhead=WHOLE), "BestEffort"),
}


@pytest.mark.parametrize("case", CLASSES)
def test_qos_class(case):
    manifest, qos = CLASSES[case]
    spec = spec_of(manifest)
    assert spec.qos == qos
    assert translate.pod(messages.pod(spec, "u")).guaranteed == (qos == "Guaranteed")


TOTALS = {
    "sum": ([], Size(2500, {"memory": 2 * GIB})),
    "larger init": ([container("i", 6), container("j", 5)], Size(6000, {"memory": 2 * GIB})),
    "sidecar before init": ([sidecar("s", 1), container("i", 6)], Size(7000, {"memory": 3 * GIB})),
    "sidecar after init": ([container("i", 6), sidecar("s", 1)], Size(6000, {"memory": 3 * GIB})),
}


@pytest.mark.parametrize("case", TOTALS)
def test_pod_total_is_the_peak_without_overhead(case):
    inits, total = TOTALS[case]
    spec = spec_of(pod(container("a", 2), container("b", "500m"), initContainers=inits, overhead=WHOLE))
    assert translate.pod(messages.pod(spec, "u")).total == total


def test_sizes_survive_the_conversion_to_shares():
    def size(manifest):
        spec = spec_of(manifest)
        return translate.size(
            messages.container(spec.containers[0], spec, messages.pod(spec, "u")).linux.resources
        )

    assert size(pod(sized(limits={"cpu": 300, "hugepages-1024Mi": "2Gi"}))) == Size(
        300_000, {"hugepages-1Gi": 2 * GIB}
    )
    assert size(pod(sized(limits=WHOLE, requests={"cpu": "1001m", "memory": 1}))) == Size(
        1001, {"memory": GIB}
    )
    assert size(pod(container(), resources={"limits": WHOLE})) == Size(2000, {"memory": GIB})


def test_an_init_container_gives_its_cpus_back_and_a_sidecar_does_not(simulate):
    ended = simulate(pod(container(cpu=12), initContainers=[container("first", 12)]))
    assert ended.column("state") == {"p/first": "completed", "p/app": "running"}
    stays = simulate(pod(container(cpu=12), initContainers=[sidecar("first", 12)]))
    assert stays.column("state") == {"p/first": "running", "p/app": "refused"}
    assert (ended.status, stays.status) == (0, 3)


def test_only_a_refused_init_container_blocks_the_rest(simulate):
    result = simulate(
        pod(container(cpu=1), name="a", initContainers=[container("big", 99)]),
        pod(container("big", 99), container(cpu=1), name="b"),
    )
    states = {"a/big": "refused", "a/app": "waiting", "b/big": "refused", "b/app": "running"}
    assert result.column("state") == states
    assert result.report["refused"] == 2
    assert "asks for 99 exclusive CPUs" in result.containers["a/big"]["refusal"]


def test_shared_containers_are_shown_where_they_end_up(simulate):
    result = simulate(pod(container(), name="early"), pod(container(cpu=8), name="late"))
    assert result.column("cpus") == {"early/app": "4-7,12-15", "late/app": "0-3,8-11"}


def test_overhead_counts_towards_admission(simulate):
    runtime_class = {"kind": "RuntimeClass", "metadata": {"name": "vm"}, "handler": "kata"}
    manifest = pod(container(cpu=15), runtimeClassName="vm")
    assert simulate(manifest, runtime_class).report["warnings"] == []
    result = simulate(manifest, {**runtime_class, "overhead": {"podFixed": {"cpu": 2}}})
    assert "request 17 of cpu, but this node has 16" in result.report["warnings"][0]
    assert result.status == 0


def test_profiles_match_on_labels_and_runtime_handler(simulate):
    config = (
        '[cpu]\nreserved = "0"\n'
        '[profiles.infra]\ncpus = "reserved"\nmatch = { labels = { tier = "infra" } }\n'
        '[profiles.vm]\ncpus = "untouched"\nmatch = { runtime_handlers = ["kata"] }\n'
    )
    result = simulate(
        pod(container(), name="a", labels={"tier": "infra"}),
        pod(container(), name="b", runtimeClassName="sealed"),
        pod(container(), name="c", runtimeClassName="kata"),
        pod(container(), name="d"),
        {"kind": "RuntimeClass", "metadata": {"name": "sealed"}, "handler": "kata"},
        config=config,
    )
    assert list(result.column("pool").values()) == ["reserved", "untouched", "untouched", "shared"]
