"""A state disk that stalls, fills up or turns read-only, a damaged checkpoint, and no agent at all."""

import contextlib
import logging
import shutil
import signal
import subprocess

import pytest

from agent.state.checkpoint import FILE, Checkpoint
from tests.fakes.cluster import Cluster, cpus
from tests.fakes.host import DirectRuntime
from tests.fakes.runtime import PATIENCE
from tests.faults.churn import KINDS, LIMITED, POOL, Churn
from tests.faults.node import running


def steps(churn, count):
    for _ in range(count):
        churn.step()
        churn.wait_for_agent()
        churn.check()


@pytest.mark.parametrize(
    "trouble", ["stalled", "broken"], ids=["a stalled disk", "an agent that cannot start"]
)
def test_the_runtime_is_answered_and_essential_pods_start(host, campaign, trouble):
    with running(host) as node:
        churn, runtime = Churn(node, campaign), node.runtime
        for _ in range(campaign.size(1, 3)):
            steps(churn, 6)
            setattr(node.controls, trouble, True)
            if trouble == "broken":
                node.end_agent(signal.SIGKILL)
            # The trouble lasts until the answers have come, so even the short form, which does not hold the
            # relay to the time, shows that it does not wait for the agent.
            runtime.timeout, runtime.plugins[0].grace = (2, 0) if campaign.full else (0.05, PATIENCE)
            churn.may_refuse, runtime.slowest = True, 0
            essential = churn.add("burstable", False, LIMITED, "kube-system")
            plain = churn.add("burstable", False, {})
            assert cpus(essential) == cpus(plain) == POOL.difference(*churn.pinned.values())
            assert churn.add("burstable", False, LIMITED) is None
            assert not churn.free_cpus() or churn.add(*KINDS[0]) is None
            counts = campaign.counts
            counts["slowest answer in ms"] = max(
                counts["slowest answer in ms"], round(1000 * runtime.slowest)
            )
            counts["outages"] += 1
            setattr(node.controls, trouble, False)
            runtime.timeout, churn.may_refuse = PATIENCE, False
            churn.wait_for_agent()
            churn.check()
        churn.finish()


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_pinning_carries_on_from_the_run_directory(host, campaign, trouble):
    if subprocess.run("unshare --mount nsenter --version", shell=True, capture_output=True).returncode:
        pytest.skip("a disk of its own needs root, unshare and nsenter")
    begin, end = {
        "full": ('! head -c 16M /dev/zero > "$0/filler"', 'rm "$0/filler"'),
        "read-only": ('mount -o remount,ro "$0"', 'mount -o remount,rw "$0"'),
    }[trouble]
    with running(host, own_disk=True) as node:
        churn = Churn(node, campaign)
        for _ in range(campaign.size(1, 25)):
            steps(churn, 3)
            complaints = node.log().count(f"cannot use {host.state}")
            if trouble == "read-only":  # the kernel remounts nothing that is open for writing
                with node.without_agent(campaign.chance.choice([signal.SIGKILL, signal.SIGTERM])):
                    node.on_disk(begin)
            else:
                node.on_disk(begin)
            for _ in range(2):
                steps(churn, 4)
                node.end_agent(campaign.chance.choice([signal.SIGKILL, signal.SIGTERM]))
            steps(churn, 4)
            campaign.counts["outages that the agent met"] += (
                node.log().count(f"cannot use {host.state}") > complaints
            )
            node.on_disk(end)
            node.end_agent(signal.SIGKILL)
        assert campaign.counts["outages that the agent met"]
        # The disk's copy has caught up, and is enough.
        steps(churn, 1)
        with node.without_agent(signal.SIGKILL):
            for file in host.run.glob(f"{FILE}*"):
                file.unlink()
        steps(churn, 3)
        churn.finish()


def damaged(data, at, chance, cut):
    return data[:at] if cut else data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


def damage_a_file(folder, chance):
    files = sorted(p for p in folder.glob(f"{FILE}*") if "damaged" not in p.name and p.stat().st_size)
    file = chance.choice(files)
    data = file.read_bytes()
    file.write_bytes(damaged(data, chance.randrange(len(data)), chance, chance.random() < 0.5))


def test_damage_to_the_checkpoint_under_churn(host, campaign):
    chance = campaign.chance
    with running(host) as node:
        churn = Churn(node, campaign)
        for _ in range(campaign.size(4, 200)):
            steps(churn, 2)
            with node.without_agent(chance.choice([signal.SIGKILL, signal.SIGTERM])):
                folders = chance.choice([[host.state], [host.run], [host.state, host.run]])
                for folder in folders:
                    damage_a_file(folder, chance)
            campaign.counts["both copies" if folders[1:] else "one copy"] += 1
            if folders[1:]:  # the relay would ask for this itself, but less and less often
                node.runtime.restart()
                churn.synchronize()
            churn.wait_for_agent()
            churn.check()
        churn.finish()


def rows_of(ledger):
    return {name: table.rows for name, table in ledger.tables.items()}


@pytest.mark.parametrize("suffix", ["", "-wal"], ids=["the database", "its log"])
def test_a_checkpoint_cut_or_corrupted_at_any_byte(host, campaign, caplog, suffix):
    """One damaged copy loses nothing and is made whole. Alone, it is believed only if it is right."""
    caplog.set_level(logging.CRITICAL)
    with contextlib.closing(DirectRuntime(host)) as agent:
        cluster = Cluster(agent)
        cluster.synchronize()
        cluster.run("db", 4)
        agent.restart_agent()
        history = [{name: dict(rows) for name, rows in rows_of(agent.engine.view.ledger).items()}]
        cluster.create(cluster.describe(cluster.run_pod("cache"), cpu=2))
        history.append(rows_of(agent.engine.view.ledger))
        if not suffix:
            agent.close()
        whole = {end: file.read_bytes() for end in {"", suffix} if (file := host.state / f"{FILE}{end}")}

    def load(state, run):
        for folder, content in (host.state, state), (host.run, run):
            if content is not None:
                shutil.rmtree(folder)
                folder.mkdir()
                for end, data in content.items():
                    (folder / f"{FILE}{end}").write_bytes(data)
        with contextlib.closing(Checkpoint(str(host.state), str(host.run))) as checkpoint:
            rows = rows_of(checkpoint.load())
            assert checkpoint.commit([]) and checkpoint.problems == []
            return rows

    chance, size = campaign.chance, len(whole[suffix])
    for at in sorted({*range(16, 32), *chance.sample(range(size), campaign.size(20, size))}):
        for cut in False, True:
            broken = whole | {suffix: damaged(whole[suffix], at, chance, cut)}
            campaign.counts["cuts" if cut else "flipped bits"] += 1
            if at % 8 and at > 100:
                assert load(*chance.sample([broken, whole], 2)) == history[-1], at
                continue
            assert load(broken, whole) == load(None, {}) == load(whole, broken) == history[-1], at
            alone = load(broken, {})
            assert alone in history or not any(alone.values()), at
