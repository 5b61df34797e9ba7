import shutil

import pytest

from agent.errors import SetupError
from agent.topology import cpulist, shapes, sysfs
from agent.topology.machine import RAM, huge_pages
from tests.fakes.machines import CPU, GIB, NODE, link, put, write_sysfs


def listed(masks):
    return [cpulist.render(mask) for mask in masks]


def read(root):
    return sysfs.read(str(root))


def assert_consistent(machine):
    node_cpus = [node.cpus for node in machine.nodes.values()]
    for groups in (machine.sockets, machine.caches, machine.cores, node_cpus):
        assert cpulist.union(groups) == machine.online
        assert sum(group.bit_count() for group in groups) == machine.online.bit_count()
    assert all(machine.nodes_of(core).bit_count() == 1 for core in machine.cores)
    assert machine.memory_nodes


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("", ""),
        ("0", "0"),
        (" 8, 0 - 3 \n", "0-3,8"),
        ("1,2,2-3", "1-3"),
        ("1023-1025,4095", "1023-1025,4095"),
    ],
)
def test_cpu_lists_come_back_in_the_kernels_form(text, canonical):
    assert cpulist.render(cpulist.parse(text)) == canonical


@pytest.mark.parametrize("text", ["3-1", "-1", "1,", "a", "0-99999999999", "16384", "1 2", "\u0663"])
def test_wrong_cpu_lists_are_rejected(text):
    with pytest.raises(ValueError, match="such as"):
        cpulist.parse(text)


def test_huge_pages_are_named_as_in_kubernetes():
    assert [huge_pages(n) for n in (64 << 10, 2 << 20, GIB)] == [
        f"hugepages-{s}" for s in ("64Ki", "2Mi", "1Gi")
    ]


def test_two_sockets_with_distant_siblings(tmp_path):
    machine = read(write_sysfs(tmp_path, 2, 2, 2, adjacent=False, isolated="1,5"))
    assert listed(machine.cores) == ["0,4", "1,5", "2,6", "3,7"]
    assert listed(machine.sockets) == listed(machine.caches) == ["0-1,4-5", "2-3,6-7"]
    assert machine.nodes[1].distances == {0: 21, 1: 10}
    assert cpulist.render(machine.isolated) == "1,5"
    assert not machine.warnings


def test_sub_numa_clusters_share_a_cache(tmp_path):
    machine = read(write_sysfs(tmp_path, 2, 4, 1, nodes=2))
    assert listed(node.cpus for node in machine.nodes.values()) == ["0-1", "2-3", "4-5", "6-7"]
    assert listed(machine.caches) == ["0-3", "4-7"]


def test_offline_cpus_are_present_but_in_no_group(tmp_path):
    machine = read(write_sysfs(tmp_path, 1, 3, 2, offline="1,4-5", isolated="3-4"))
    assert listed(machine.cores) == ["0", "2-3"]
    assert cpulist.render(machine.isolated) == "3"
    assert cpulist.render(sysfs.present(str(tmp_path))) == "0-5"
    assert_consistent(machine)


def test_intel_hybrid_cores(tmp_path):
    write_sysfs(tmp_path, 1, 4, 2)
    for cpu in range(4, 8):
        put(tmp_path, f"{CPU}/cpu{cpu}/topology/thread_siblings_list", cpu)
    put(tmp_path, "sys/devices/cpu_atom/cpus", "4-7")
    machine = read(tmp_path)
    assert listed(machine.cores) == ["0-1", "2-3", "4", "5", "6", "7"]
    assert cpulist.render(machine.efficient) == "4-7"


def test_arm_without_l3_or_numa_and_with_little_cores(tmp_path):
    write_sysfs(tmp_path, 1, 4, 1)
    shutil.rmtree(tmp_path / NODE)
    for cpu, capacity in enumerate([446, 446, 1000, 1024]):
        shutil.rmtree(tmp_path / CPU / f"cpu{cpu}/cache")
        put(tmp_path, f"{CPU}/cpu{cpu}/cpu_capacity", capacity)
    machine = read(tmp_path)
    assert listed(machine.caches) == ["0-3"]
    assert cpulist.render(machine.efficient) == "0-1"
    assert not machine.warnings
    assert_consistent(machine)


def test_huge_pages_come_out_of_a_nodes_memory(tmp_path):
    machine = read(write_sysfs(tmp_path, memory={0: 8 * GIB, 1: 0}, huge_pages={2 << 20: 512, GIB: 2}))
    assert machine.nodes[0].memory == {RAM: 5 * GIB, "hugepages-2Mi": GIB, "hugepages-1Gi": 2 * GIB}
    assert machine.memory_nodes == 0b1


def memory_types(root):
    return [node.memory_type for node in read(root).nodes.values()]


def test_memory_only_nodes_are_told_by_size_for_want_of_better(tmp_path):
    write_sysfs(tmp_path, memory={0: 32 * GIB, 1: 32 * GIB, 2: 128 * GIB, 3: 16 * GIB})
    assert memory_types(tmp_path) == ["dram", "dram", "pmem", "hbm"]


def test_provider_and_bandwidth_outrank_size(tmp_path):
    write_sysfs(tmp_path, 1, memory={0: 32 * GIB, 1: 64 * GIB, 2: 8 * GIB, 3: 64 * GIB, 4: 8 * GIB})
    for node, place in (1, "platform/ACPI0017:00/root0/region0"), (2, "LNXSYSTM:00/ndbus0/region1"):
        put(tmp_path, f"sys/devices/{place}/dax{node}.0/target_node", node)
        link(tmp_path, f"sys/bus/dax/devices/dax{node}.0", tmp_path / f"sys/devices/{place}/dax{node}.0")
    for node, bandwidth in (0, 100), (3, 400), (4, 30):
        put(tmp_path, f"{NODE}/node{node}/access0/initiators/read_bandwidth", bandwidth)
    assert memory_types(tmp_path) == ["dram", "cxl", "pmem", "hbm", "cxl"]


def test_a_node_whose_cpus_are_all_offline_still_has_dram(tmp_path):
    write_sysfs(tmp_path, offline="8-15")
    link(tmp_path, f"{NODE}/node1/cpu8", tmp_path / CPU / "cpu8")
    assert memory_types(tmp_path) == ["dram", "dram"]


@pytest.mark.parametrize("damage", [None, "", "nonsense", "0-99", "9" * 5000, "\0\u00b2"])
def test_any_one_damaged_file_gives_a_reading_or_names_the_file(tmp_path, damage):
    write_sysfs(tmp_path, 2, 1, 2, memory={0: GIB, 1: GIB, 2: GIB}, huge_pages={2 << 20: 4})
    for file in sorted(path for path in tmp_path.rglob("*") if path.is_file()):
        good = file.read_text()
        file.unlink() if damage is None else file.write_text(damage)
        if file.name == "online" and damage != "0-99":
            with pytest.raises(SetupError, match="cpu/online"):
                read(tmp_path)
        else:
            assert_consistent(read(tmp_path))
        file.write_text(good)


def test_one_warning_for_each_kind_of_missing_file(tmp_path):
    write_sysfs(tmp_path)
    for file in [*tmp_path.rglob("thread_siblings_list"), *tmp_path.rglob("distance")]:
        file.unlink()
    distance, siblings = read(tmp_path).warnings
    assert "node0/distance" in distance
    assert "cpu0/topology/thread_siblings_list" in siblings


@pytest.mark.parametrize("adjacent", [True, False])
def test_a_shape_equals_the_same_machine_in_sysfs(tmp_path, adjacent):
    real = read(write_sysfs(tmp_path, 2, 8, 2, nodes=2, caches=4, adjacent=adjacent))
    made = shapes.build(shapes.Shape(2, 8, 2, nodes=2, caches=4, memory=16 * GIB, adjacent=adjacent))
    assert vars(made) == vars(real)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("2 sockets, 32 cores, SMT", shapes.Shape(2, 32, 2)),
        (" 1 Socket;8 cores per socket,  no SMT,", shapes.Shape(1, 8, 1)),
        ("16 cores, SMT4, 4 NUMA nodes, 8 L3, 1 TiB RAM", shapes.Shape(1, 16, 4, 4, 8, memory=1 << 40)),
        ("4 P-cores, 2 threads per core, 8 E-cores", shapes.Shape(1, 4, 2, efficient=8)),
    ],
)
def test_shapes_as_people_write_them(text, shape):
    assert shapes.parse(text) == shape
    machine = shapes.machine(text)
    assert machine.efficient.bit_count() == shape.efficient
    assert_consistent(machine)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no number of cores"),
        ("4 cores, 2 gpus", "'2 gpus' is no part"),
        ("4 cores, 8 cores", "twice"),
        ("0 cores", "has no cores"),
        ("64 sockets, 999 cores", "Linux takes 8192"),
        ("2 cores, 4 nodes", "more nodes or caches than its 2 cores"),
    ],
)
def test_wrong_shapes(text, message):
    with pytest.raises(SetupError, match=message):
        shapes.machine(text)
