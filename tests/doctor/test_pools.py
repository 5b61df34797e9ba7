"""Named pools and locality in `bayplan config check` and `bayplan doctor`."""

import pytest

from tests.doctor.test_config_check import effects, listed
from tests.fakes.machines import CPU, put

JOIN = {"cpu-pool.bayplan": "batch"}
BATCH = "[cpu_pools.batch]\ncpus = '12-15'\n"


def reserve_by_kubelet(host, cpus):
    host.config.write_text(host.config.read_text().replace('reserved = "0-1"', ""))
    put(host.root, "var/lib/kubelet/config.yaml", f'reservedSystemCPUs: "{cpus}"')


@pytest.mark.parametrize(
    ("pools", "words"),
    [
        ("a.cpus = '4-7', b.cpus = '6-9'", "cpu_pools.b.cpus: cpu_pools.a.cpus has CPUs 6-7 too"),
        ("a.cpus = '14-17'", "cpu_pools.a.cpus: there is no CPU 16-17"),
        ("a.max = 17", "cpu_pools.a.max: this machine has 16 CPUs"),
        ("a = {min = 4, max = 2}", "cpu_pools.a.min: it is above max"),
        ("a = {cpus = '4-5', max = 2}", "cpu_pools.a.max: the pool has fixed CPUs"),
        ("a.cpus = '1-3'", "cpu_pools.a.cpus: cpu.reserved has CPU 1"),
        ("a.cpus = '2-15'", "cpu_pools.a.cpus: it needs 14 CPUs, but cpu.min_shared = 1"),
        ("a.min = 8, b.min = 6", "cpu_pools.b.min: it needs 6 CPUs"),
    ],
)
def test_a_wrong_pool_is_refused_by_its_key(host, bayplan, pools, words):
    host.configure(f"cpu_pools = {{{pools}}}")
    status, printed = bayplan("config", "check")
    assert status == 3 and printed.startswith("invalid:") and f"test.toml: {words}" in printed


@pytest.mark.parametrize("key", ["cpus = '10-13'", "min = 12"])
@pytest.mark.parametrize("taker", ["kubelet", "isolcpus"])
def test_a_pool_is_held_to_what_the_kubelet_and_the_kernel_take(host, cri, bayplan, taker, key):
    host.configure(f"[cpu_pools.a]\n{key}")
    assert bayplan("config", "check")[0] == 0
    if taker == "kubelet":
        reserve_by_kubelet(host, "12-15")
    else:
        put(host.root, f"{CPU}/isolated", "12-15")
    named = f"cpu_pools.a.{key.split()[0]}:"
    status, verdict = bayplan("config", "check", "--json")
    assert status == 3 and named in verdict["error"]
    (finding,) = (it for it in bayplan("doctor", "--json")[1]["findings"] if it["check"] == "configuration")
    assert finding["level"] == "problem" and named in finding["message"]


def test_who_moves_at_once_is_as_predicted(host, cri, cluster, bayplan):
    host.configure(BATCH)
    job, web = cluster.run("job", 1, "burstable", JOIN), cluster.run("web", 1, "burstable")
    near = cluster.run("near", 1, "burstable", {"locality.bayplan": "numa-node"})
    assert bayplan("config", "check", "--json")[1]["effects"] == []
    running = {"job": job, "web": web, "near": near}
    before = {pod: listed(each) for pod, each in running.items()}
    host.configure("[cpu_pools.batch]\ncpus = '4-5'\n[cpu_pools.spare]")
    status, verdict = bayplan("config", "check", "--json")
    assert "shared pool: 2-3,6-15\npool batch: 4-5\npool spare: no CPUs\n" in bayplan("config", "check")[1]
    cluster.update(web)
    assert effects(verdict) == {
        ("at-once", pod): f"cpuset: {before[pod]} -> {listed(each)}" for pod, each in running.items()
    }
    assert (status, verdict["cpu_pools"][0]) == (0, {"name": "batch", "cpus": "4-5"})


def test_who_joins_or_leaves_at_a_restart(host, cri, cluster, bayplan):
    def profiles(first, others):
        return f"{BATCH}[profiles.a]\nmatch.namespaces = ['a']\n{first}\n[profiles.b]\nmatch = {{}}\n{others}"

    host.configure(profiles("cpu_pool = 'batch'", ""))
    cluster.run("leaves", 1, "burstable", namespace="a")
    cluster.run("joins", 1, "burstable")
    cluster.run("pinned", 2)
    host.configure(profiles("locality = 'cache'", "cpu_pool = 'batch'\ncpus = 'exclusive'"))
    assert effects(bayplan("config", "check", "--json")[1]) == {
        ("at-restart", "leaves"): "cpu-pool: batch -> unset; locality: unset -> cache",
        ("at-restart", "joins"): "cpu-pool: unset -> batch",
    }


def test_a_pools_host_settings_change_at_once(host, cri, cluster, bayplan):
    host.configure(BATCH)
    cluster.run("job", 1, "burstable", JOIN)
    host.configure(f"{BATCH}[profiles.quiet]\ncpu_pool = 'batch'\ninterrupts = false")
    found = effects(bayplan("config", "check", "--json")[1])
    assert found["at-once", "job"] == "pool batch: interrupts: unset -> off"


def test_a_removed_pool_and_one_that_has_to_wait(host, cri, cluster, bayplan):
    host.configure(BATCH)
    cluster.run("job", 1, "burstable", JOIN)
    held = listed(cluster.run("pinned", 2))
    host.configure(f"[cpu_pools.other]\ncpus = '{held},15'")
    status, verdict = bayplan("config", "check", "--json")
    assert (status, effects(verdict)["at-once", "job"]) == (3, f"cpuset: 12-15 -> {verdict['shared']}")
    assert "which this node lacks" in effects(verdict)["refused", "job"]
    (warning,) = verdict["warnings"]
    assert warning.startswith("pool other gets 1 CPU in place of 3")


def test_the_drop_in_opens_a_pool_to_a_namespace_but_makes_up_no_pool(host, cri, cluster, bayplan):
    host.configure("[cpu_pools.'etl.v2']\nnamespaces = ['etl']")
    cluster.plant("job", 1, "burstable", {"cpu-pool.bayplan": "etl.v2"})
    cluster.plant("lost", 1, "burstable", {"cpu-pool.bayplan": "absent"})
    found = bayplan("doctor", "--json")[1]
    assert found["admit"]["toml"] == '[cpu_pools."etl.v2"]\nnamespaces = ["etl", "default"]\n'
    assert {it["pod"]: bool(it["obstacle"]) for it in found["refused"]} == {"job": False, "lost": True}
    put(host.root.parent, found["admit"]["file"], found["admit"]["toml"])
    assert [it["pod"] for it in bayplan("doctor", "--json")[1]["refused"]] == ["lost"]
