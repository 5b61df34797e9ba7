"""The manual's recipes as they are printed, but for the images."""

import pytest

from testnode import probes, product
from testnode.pods import container, pod
from testnode.wait import until
from tests import manual
from tests.node import common, device_plugin

pytestmark = pytest.mark.extended

APART = GPU, BATCH = "GPU training", "Fencing off batch work"


def with_the_nodes_programs(manifest):
    """In place of an image that has fuse-overlayfs."""
    folders = {"usr": "/usr", "lib": "/usr/lib", "lib64": "/usr/lib64"}
    manifest["spec"]["volumes"] = [
        {"name": name, "hostPath": {"path": path}} for name, path in folders.items()
    ]
    manifest["spec"]["containers"][0] |= {
        "volumeMounts": [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in folders],
        "env": [{"name": "PATH", "value": "/bin:/usr/bin"}],
    }


def test_each_recipe_gives_what_it_says(node):
    node.sh("modprobe -a vfio rdma_ucm; rm -f /etc/bayplan/config.toml")
    given = [
        common.recipe(node, title) for title in manual.blocks("recipes.md", "toml") if title not in APART
    ]
    with_the_nodes_programs(given[2])
    names = du, ranks, build, collector = ["{namespace}/{name}".format(**each["metadata"]) for each in given]
    try:
        node.sh("bayplan install --door nri,wrapper", timeout=product.TIMEOUT)
        for each in given:
            node.apply(each)
        for name in du, ranks, collector:
            node.wait_running(name)

        main = probes.container(node, du, "main")
        assert (len(main.cpus), main.mems, main.memlock) == (4, {1}, "unlimited"), "node 1 has the huge pages"
        assert probes.unbalanced(node) == main.cpus
        assert not probes.movable_interrupts(node) & main.cpus
        assert not any(mask & main.cpus for mask in probes.kernel_work_masks(node).values())
        script = "echo $BAYPLAN_HOUSEKEEPING_CPUS; grep Cpus_allowed_list /proc/$$/status"
        core, _, affinity = node.exec(du, "main", script).split()
        assert probes.numbers(affinity) == probes.numbers(core) < main.cpus
        assert not probes.container(node, du, "exporter").cpus & main.cpus
        assert node.exec(du, "main", "exec 3<>/dev/vfio/vfio && echo opens").strip() == "opens"

        solver = probes.container(node, ranks, "main")
        assert (len({cpu // 2 for cpu in solver.cpus}), len(solver.cpus), solver.memlock) == (
            2,
            2,
            "unlimited",
        )
        told = node.exec(ranks, "main", "exec 3<>/dev/infiniband/rdma_cm && echo $BAYPLAN_EXCLUSIVE_CPUS")
        assert probes.numbers(told) == solver.cpus

        assert probes.container(node, collector, "main").cpus == {0, 1}

        until(
            lambda: node.get(build)["status"]["phase"] in ("Succeeded", "Failed"),
            "the build",
            common.PATIENCE,
        )
        output = node.kubectl("logs", "-n", *build.split("/"))
        assert "hello\nfuse-overlayfs /tmp/merged fuse" in output
    finally:
        node.delete(*names)
        node.sh("rm /etc/bayplan/conf.d/recipe-*; bayplan install --door nri", timeout=product.TIMEOUT)


def test_a_trainer_runs_beside_its_gpu_and_batch_work_in_its_pool(node):
    """The GPU is the far node's disk, which a made-up /proc lists as NVIDIA's driver would."""
    trainer = common.recipe(node, GPU)
    pinned = pod("pinned-trainer", container("main", 2), namespace="ml-vision")
    pinned["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = 1
    names = "ml-vision/trainer", "ml-vision/pinned-trainer", "etl-nightly/transform", "neighbour"
    try:
        with device_plugin.gpus(node):
            for manifest in trainer, pinned:
                node.apply(manifest)
                node.wait_running(f"ml-vision/{manifest['metadata']['name']}")
            shared, own = (probes.container(node, name, "main") for name in names[:2])
            assert (len(own.cpus & common.FAR), own.mems) == (2, {1})
            assert (shared.cpus, shared.mems, shared.memlock) == (common.FAR - own.cpus, {0, 1}, "unlimited")
            assert "NVIDIA_VISIBLE_DEVICES" in node.sh("bayplan explain ml-vision/trainer")
            node.delete(*names[:2])

        common.ensure(node, common.neighbour())
        node.apply(common.recipe(node, BATCH))
        node.wait_running("etl-nightly/transform")
        batch, other = (probes.container(node, name, "main").cpus for name in names[2:])
        assert (len(batch), other) == (4, common.ORDINARY - batch)
    finally:
        node.delete(*names)
        node.sh("rm /etc/bayplan/conf.d/recipe-*")
