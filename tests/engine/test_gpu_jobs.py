"""On machines with eight GPUs, eight jobs each land beside their own GPU, in any order of arrival."""

import contextlib
import tempfile
from random import Random

import pytest

from tests.fakes import gpu_machines
from tests.fakes.cluster import Cluster, cpus, mems
from tests.fakes.gpu_machines import GPUS, SHAPES, WAYS, GpuHost
from tests.fakes.host import DirectRuntime
from tests.fakes.kernel import cgroup_of


def sizes_that_nearly_fill(host, reserved, random):
    """They leave one or two CPUs of each node, in parts that fit no cache or core."""
    sizes = {}
    for node in sorted(set(host.node_of)):
        gpus = [gpu for gpu in GPUS if host.node_of[gpu] == node]
        total = len(host.cpus_near(gpus[0]) - reserved) - random.randint(1, 2)
        cuts = sorted(random.sample(range(1, total), len(gpus) - 1))
        sizes |= {gpu: end - start for gpu, start, end in zip(gpus, [0, *cuts], [*cuts, total], strict=True)}
    return sizes


@pytest.mark.parametrize("reserved", ["", "0-2"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_job_lands_beside_its_gpu(shape, reserved):
    with tempfile.TemporaryDirectory() as folder:
        host = GpuHost(folder, **SHAPES[shape])
        host.configure(f'[cpu]\nreserved = "{reserved}"')
        with contextlib.closing(DirectRuntime(host)) as agent:
            cluster = Cluster(agent)
            cluster.synchronize()
            for way, how in WAYS.items():
                random = Random(f"{shape} {reserved} {way}")
                sizes = sizes_that_nearly_fill(host, {0, 1, 2} if reserved else set(), random)
                jobs = {
                    gpu: gpu_machines.run(cluster, f"job{gpu}", sizes[gpu], **how(gpu))
                    for gpu in random.sample(GPUS, len(GPUS))
                }
                for gpu, job in jobs.items():
                    assert len(cpus(job)) == sizes[gpu], way
                    assert cpus(job) <= host.cpus_near(gpu), way
                    assert mems(job) == str(host.node_of[gpu]), way
                for job in jobs.values():
                    cluster.delete(job)


@pytest.mark.parametrize("locality", ["devices", "numa-node"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_burstable_job_runs_beside_its_gpu(shape, locality):
    with tempfile.TemporaryDirectory() as folder:
        host = GpuHost(folder, **SHAPES[shape])
        host.configure(f'[profiles.default]\nlocality = "{locality}"\nmatch = {{}}')
        with contextlib.closing(DirectRuntime(host)) as agent:
            cluster = Cluster(agent)
            cluster.synchronize()
            for way, how in WAYS.items():
                random = Random(f"{shape} {way}")
                sizes = sizes_that_nearly_fill(host, {0, 1}, random)
                jobs = {
                    gpu: gpu_machines.run(cluster, f"job{gpu}", sizes[gpu], "burstable", **how(gpu))
                    for gpu in random.sample(GPUS, len(GPUS))
                }
                for gpu, job in jobs.items():
                    assert (cpus(job), mems(job)) == (host.cpus_near(gpu) - {0, 1}, ""), way
                    cluster.delete(job)


def test_a_sidecar_follows_its_pods_gpu_and_a_finished_job_keeps_nobody_away(host, tunable):
    gpus = GpuHost(host.folder)
    node = tunable()
    pod = node.run_pod("served", "burstable", {"locality.bayplan": "devices"})
    sidecar = node.run(pod, 0.1, name="sidecar")
    assert cpus(sidecar) == set(range(2, 16))
    node.start(node.create(gpu_machines.passed(node.describe(pod, cpu=1), nodes=[0])))
    assert cpus(sidecar) == gpus.cpus_near(0) - {0, 1}

    finished = gpu_machines.run(node, "finished", 4, nodes=[1])
    node.stop(finished)
    node.kernel.remove(cgroup_of(finished).rpartition("/")[0])  # as the kubelet does, with the sandbox left
    assert cpus(gpu_machines.run(node, "next", 4, nodes=[1])) == cpus(finished)
