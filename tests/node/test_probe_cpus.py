"""`exec-cpus: housekeeping`, by what the probes and the commands themselves read from the kernel."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from testnode import probes, product
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

CONFIG = """
[profiles.partition]
exec_cpus = "housekeeping"
load_balancing = false
[profiles.mixed]
exec_cpus = "housekeeping"
plus_shared = true
"""
RUNTIMES = {"runc": None, "crun": "crun"}
REPORT = "grep Cpus_allowed_list /proc/self/status"
EACH = 25  # probes, and as many commands


def probed(name, cpu=4, profile="partition", **options):
    command = ["/bin/sh", "-c", f"{REPORT} >>/tmp/probes"]
    probe = {"exec": {"command": command}, "periodSeconds": 2, "timeoutSeconds": 120}
    main = container("main", cpu) | {"readinessProbe": probe}
    return pod(name, main, annotations={"profile.bayplan": profile}, **options)


def use_doors(node, doors):
    node.sh(f"bayplan install --door {doors}", timeout=product.TIMEOUT)


@pytest.fixture(scope="module", autouse=True)
def configured(node):
    common.configure(node, CONFIG)
    yield
    node.delete(*RUNTIMES, "early", "mixed")
    use_doors(node, "nri")


@pytest.fixture
def wrapper(node):
    if "wrapper" not in node.sh("cat /etc/bayplan/doors"):
        use_doors(node, "nri,wrapper")


def affinities(node, name, count):
    """Of the next `count` probes, and of as many commands."""
    log = f"/proc/{node.pid(name, 'main')}/root/tmp/probes"
    node.wait_for_exec(name, "main")
    node.sh(f": >{log}")
    with ThreadPoolExecutor(2) as pool:
        lines = list(pool.map(lambda _: node.exec(name, "main", REPORT), range(count)))
    until(lambda: int(node.sh(f"wc -l <{log}")) >= count, "the probes", 3 * common.PATIENCE)
    lines += node.sh(f"head -n {count} {log}").splitlines()
    return [probes.numbers(line.split()[1]) for line in lines]


def told(node, name):
    text = node.sh(f"cat /proc/{node.pid(name, 'main')}/root/.bayplan/placement.json")
    return probes.numbers(json.loads(text)["exec_cpus"])


def wait_for_event(node, name, text):
    until(lambda: any(text in event for event in node.events(name)), f"{text!r}", common.PATIENCE)


def test_without_the_wrapper_it_is_refused_with_the_command_that_adds_it(node):
    use_doors(node, "nri")
    node.apply(probed("early"))
    wait_for_event(node, "early", "run `bayplan install --door nri,wrapper`")
    use_doors(node, "nri,wrapper")
    if node.runtime == "containerd.service":  # where a container has its sandbox's runtime
        wait_for_event(node, "early", "its pod is older than the wrapper")
    node.delete("early")


def test_every_probe_and_command_runs_on_the_housekeeping_core_before_and_after_a_resize(node, wrapper):
    common.ensure(node, *(probed(name, runtime_class=kind) for name, kind in RUNTIMES.items()))
    cores = {name: told(node, name) for name in RUNTIMES}

    def has_size(name, size):
        main, core = probes.container(node, name, "main"), cores[name]
        assert (len(main.cpus), core) == (size, {min(core), min(core) + 1})
        assert core < main.cpus <= probes.unbalanced(node)

    for size in 4, 6:
        for name in RUNTIMES:
            node.resize(name, "main", size)
            common.eventually(partial(has_size, name, size), "its partition to follow")
        for name, core in cores.items():
            assert affinities(node, name, EACH) == [core] * 2 * EACH, name
    for name, core in cores.items():
        variables = node.sh(f"tr '\\0' '\\n' </proc/{node.pid(name, 'main')}/environ")
        assert f"BAYPLAN_EXEC_CPUS={min(core)}-{max(core)}\n" in variables
        assert not any("probe" in event for event in node.events(name)), "none has failed"
    assert common.status(node)["problems"] == []


def test_a_command_does_not_start_the_agent(node, wrapper):
    common.ensure(node, probed("runc"))
    started = "journalctl --sync; journalctl -qu bayplan | grep -c Starting"
    node.sh("systemctl stop bayplan-reconcile.timer")
    try:
        until(lambda: not probes.agent_pid(node), "the agent to exit", common.PATIENCE)
        before = node.sh(started)
        assert affinities(node, "runc", 2) == [told(node, "runc")] * 4
        assert (probes.agent_pid(node), node.sh(started)) == (0, before)
    finally:
        node.sh("systemctl start bayplan-reconcile.timer")


@pytest.mark.parametrize("kind", RUNTIMES.values(), ids=RUNTIMES)
def test_with_shared_cpus_besides_they_run_on_those(node, wrapper, kind):
    node.delete(*RUNTIMES, "mixed")
    common.ensure(node, probed("mixed", 2, "mixed", runtime_class=kind))
    shared = told(node, "mixed")
    assert (len(shared), probes.container(node, "mixed", "main").cpus) == (12, common.ORDINARY)
    assert affinities(node, "mixed", 3) == [shared] * 6
