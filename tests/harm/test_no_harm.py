"""Random pods and accidents on a made-up node, with the oracle after each step."""

import ast
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.faults.conftest import SEED, Campaign
from tests.harm import manifests, random_pods, relay, steps
from tests.harm.node import RUNTIMES, Kind
from tests.harm.pool_oracle import is_member, locality_of
from tests.harm.run import running

STEPS = 50
ORACLE = "oracle", "pool_oracle", "requests", "observation", "manifests", "kernel_files"
CGROUPS = (2, "slices"), (2, "updates"), (1, "slices")
DEFAULT_LOCALITIES = "machine", "machine", "numa-node", "cache"


def play(seed, reached, has_pools=False):
    """The seed also chooses the kind of node, so that any 12 in a row have every kind."""
    chance, (version, shared_by) = random.Random(seed), CGROUPS[seed % len(CGROUPS)]
    kind = Kind(RUNTIMES[seed % len(RUNTIMES)], version, shared_by, has_newer_kubelet=chance.random() < 0.5)
    if has_pools:
        kind = kind._replace(has_pools=True, locality=chance.choice(DEFAULT_LOCALITIES))
    with running(kind, f"SEED={seed}") as run:
        choices = steps.Steps(run.node, chance)
        for _ in random_pods.POOLS if has_pools else ():
            run.check(choices.configure_pool())
        for _ in range(STEPS):
            before, step = run.seen, choices.take_any()
            run.check(step)
            reached.update(_kinds(step, run.seen))
            reached.update(_kinds_with_pools(step, before, run.seen) if has_pools else ())
        run.finish()


def _kinds(step, seen):
    yield from (step.kind, step.accident, *(entry.reason for entry in seen.entries))
    if pod := seen.pods.get(step.pod):
        manifest = pod.manifest
        yield from (f"refused by {failure.by}" for failure in pod.failures.values())
        yield from (manifest.container(name).role for name in pod.running)
        traits = [manifest.handler, "pod-level" if manifest.pod_level else "container-level"]
        traits.append(f"{manifest.settings.get('numa-scope', 'container')} scope")
        yield from (manifest.qos, *traits) if pod.running else ()
        yield from (f"pinned, {trait}" for trait in traits if seen.own_cpus(pod))


def _kinds_with_pools(step, before, seen):
    for name, had in before.pools.items():
        has = seen.pools.get(name, had)
        if any(is_member(each) and each.pod.manifest.pool == name for each in seen.workloads):
            yield from ["a pool grows"] if has - had else ()
            yield from ["a pool gives up CPUs"] if had & seen.online - has else ()
            yield from ["a pool is removed under its members"] if name not in seen.pools else ()
    earlier = {each.id: each for each in before.workloads}
    for each in seen.workloads:
        manifest, locality = each.pod.manifest, locality_of(seen, each)
        if not (is_member(each) or locality):
            continue
        who = "local" if locality else "member"
        traits = [manifest.qos, manifest.handler, "pod-level" if manifest.pod_level else "container-level"]
        if step.pod in ("", manifest.name):
            traits.append(step.kind)
            yield f"member or local, {step.accident}"
        traits += ["beside pinned CPUs"] if seen.own_cpus(each.pod) else []
        traits += ["widened"] if seen.lists("group_widened", pod=each.pod) else []
        if locality:
            was_wide = each.id in earlier and before.lists("group_widened", pod=each.pod, name=each.name)
            traits += ["narrowed"] if was_wide and each.cpus < seen.shared else []
            traits += [locality, "by annotation" if "locality" in manifest.settings else "by default"]
        elif pool := seen.configuration.pools.get(manifest.pool):
            traits.append("fixed" if pool.cpus else "following")
        yield from (f"{who}, {trait}" for trait in traits)
    if (pod := seen.pods.get(step.pod)) and pod.manifest.pool:
        yield from (f"member, refused by {failure.by}" for failure in pod.failures.values())


def test_no_pod_is_worse_off_and_all_that_is_missing_is_listed():
    reached = Counter()
    for seed in range(SEED, SEED + Campaign().size(short=24, full=600)):
        play(seed, reached)
    traits = manifests.RUNC, manifests.GVISOR, manifests.KATA, "pod-level", "pod scope", "container scope"
    expected = {
        *(kind.__name__ for kind in steps.WEIGHTS if kind is not steps.Steps.fill_node),  # it is a resize
        *relay.ACCIDENTS,
        *(
            manifests.GUARANTEED,
            manifests.BURSTABLE,
            manifests.BEST_EFFORT,
            manifests.INIT,
            manifests.SIDECAR,
        ),
        *traits,
        *(f"pinned, {trait}" for trait in traits),
        *(f"refused by {who}" for who in (relay.AGENT, relay.FALLBACK)),
        *("requests_do_not_fit", "needs_restart", "refusal_loop", "pinned_on_reserved", "memory_short"),
    }
    assert not sorted(expected - reached.keys())


def test_the_same_holds_with_named_pools_and_locality():
    reached = Counter()
    for seed in range(SEED, SEED + Campaign().size(short=12, full=600)):
        play(seed, reached, has_pools=True)
    of_both = (
        *(manifests.GUARANTEED, manifests.BURSTABLE, manifests.BEST_EFFORT),
        *(manifests.RUNC, manifests.GVISOR, manifests.KATA, "pod-level", "widened"),
        *("resize", "crash", "hotplug", "configure_pool", "lose_checkpoint", "restart_agent"),
    )
    of_local = "narrowed", "socket", "numa-node", "cache", "by annotation", "by default", "beside pinned CPUs"
    of_members = "fixed", "following", f"refused by {relay.AGENT}"
    expected = {
        *(f"local, {trait}" for trait in (*of_both, *of_local)),
        *(f"member, {trait}" for trait in (*of_both, *of_members)),
        *(f"member or local, {accident}" for accident in relay.ACCIDENTS),
        *("a pool grows", "a pool gives up CPUs", "a pool is removed under its members", "pool_size_wrong"),
    }
    if Campaign.full:  # this is rare, and test_pools.py has an example
        expected.add("member, beside pinned CPUs")
    assert not sorted(expected - reached.keys())


@pytest.mark.parametrize("module", ORACLE)
def test_the_oracle_shares_no_code_with_the_agent(module):
    allowed = {f"tests.harm.{name}" for name in ORACLE}
    for node in ast.walk(ast.parse(Path(__file__).with_name(f"{module}.py").read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            assert all(name in allowed or not name.startswith(("agent", "tests")) for name in names)
