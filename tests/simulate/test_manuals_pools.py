"""The manual's examples of named pools and locality, as they are printed."""

import yaml

from agent.topology import cpulist
from tests import manual
from tests.simulate.helpers import container, pod

MACHINE = "--shape", "2 sockets, 8 cores, SMT"


def in_namespace(namespace, manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}}


def cpus_by_pod(found):
    return {label.partition("/")[0]: cpulist.parse(cpus) for label, cpus in found.column("cpus").items()}


def test_batch_work_is_fenced_off_up_to_its_max(simulate):
    config, text = (manual.blocks("recipes.md", kind)["Fencing off batch work"] for kind in ("toml", "yaml"))
    jobs = [yaml.safe_load(text.replace("name: transform", f"name: job{place}")) for place in range(3)]
    found = simulate(pod(container(), name="web"), *jobs, config=config, machine=MACHINE)
    cpus = cpus_by_pod(found)
    assert (cpus["job0"].bit_count(), cpus["job1"], cpus["web"]) == (
        8,
        cpus["job0"],
        0xFFFFFFFF & ~cpus["job0"],
    )
    assert "cpu_pools.batch.max" in found.column("refusal")["job2/main"]


def test_the_balloons_policy_and_its_translation_have_the_same_pools(simulate):
    policy, config = (manual.blocks("migration.md", kind)["From balloons"] for kind in ("yaml", "toml"))
    types = {each["name"]: each for each in yaml.safe_load(policy)["spec"]["balloonTypes"]}
    annotated = {"balloon.balloons.resource-policy.nri.io": "batch"}
    pods = [
        pod(container(cpu=1), name="video", labels={"tier": "media"}),
        in_namespace("etl-1", pod(container(cpu=types["batch"]["maxCPUs"] - 1), name="job")),
        pod(container(cpu=1), name="annotated", annotations=annotated),
        in_namespace("monitoring", pod(container(), name="collector")),
        pod(container(cpu=2), name="web"),
    ]
    cpus = cpus_by_pod(simulate(*pods, config=config, machine=MACHINE))
    assert cpus["video"].bit_count() == types["media"]["minCPUs"]
    assert cpus["job"].bit_count() == types["batch"]["maxCPUs"] and cpus["annotated"] == cpus["job"]
    assert cpus["collector"] == 0b11 and not cpus["web"] & (cpus["video"] | cpus["job"] | 0b11)
    assert cpus["web"].bit_count() > 2 and any(not cpus["web"] & ~node for node in (0x00FF00FF, 0xFF00FF00))
