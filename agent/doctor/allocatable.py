"""Findings about the CPUs that the kubelet offers to pods, beside those that bayplan has for them. No I/O."""

from collections.abc import Iterator

from agent.doctor.findings import OK, PROBLEM, WARNING, Finding
from agent.errors import counted
from agent.host.kubelet import RESERVED, Kubelet
from agent.placement.pools import Pools
from agent.policy import quantities, settings
from agent.topology.cpulist import named, render

_CHECK = "kubelet"


def findings(found: Kubelet, pools: Pools) -> Iterator[Finding]:
    yield from _unreserved_host_cpus(pools)
    if not (found.running or found.settings):
        return
    yield from _other_reserved_cpus(found, pools)
    allocatable = 1000 * pools.machine.online.bit_count() - found.reserved_millicpus
    overcommit = list(_overcommit(allocatable, pools))
    yield from overcommit or _largest_pod(allocatable, pools)


def _unreserved_host_cpus(pools: Pools) -> Iterator[Finding]:
    if pools.pinned_last and not pools.reserved:
        message = (
            f"no CPU is reserved, so bayplan pins the host's {named('CPU', pools.pinned_last)} last, "
            "but a full node leaves the host none"
        )
        yield Finding(_CHECK, WARNING, message, f'set its {RESERVED} to "{render(pools.pinned_last)}"')


def _other_reserved_cpus(found: Kubelet, pools: Pools) -> Iterator[Finding]:
    if not found.reserved:
        return
    ours = named("CPU", pools.reserved) if pools.reserved else "no CPU"
    if found.reserved & pools.machine.online == pools.reserved:
        yield Finding(_CHECK, OK, f"it reserves {ours}, as bayplan does")
        return
    origin = found.settings[RESERVED].origin
    message = f"it reserves {named('CPU', found.reserved)} ({origin}), but bayplan reserves {ours}"
    remedy = f'set cpu.reserved = "{render(found.reserved)}", or change the kubelet\'s {RESERVED}'
    yield Finding(_CHECK, PROBLEM, message, remedy)


def _overcommit(allocatable: int, pools: Pools) -> Iterator[Finding]:
    # With no ordinary CPUs, pods get the isolated ones, and share the reserved ones.
    usable = pools.ordinary or pools.machine.online
    if allocatable <= 1000 * usable.bit_count():
        return
    causes = []
    if pools.reserved:
        causes.append(f"bayplan reserves {named('CPU', pools.reserved)}")
    if pools.isolated:
        causes.append(f"isolcpus= takes {named('CPU', pools.isolated)}")
    message = (
        f"it counts {quantities.show(allocatable)} of CPU as allocatable, but {' and '.join(causes)}, which "
        f"leaves {counted(usable.bit_count(), 'CPU')} for ordinary pods, so the node can be overcommitted"
    )
    remedy = f'set its {RESERVED} to "{render(pools.reserved)}"'
    if pools.isolated:
        withheld = (pools.reserved | pools.isolated).bit_count()
        remedy = (
            "unless pods ask for the isolated CPUs, boot without isolcpus=, or reserve a cpu amount of "
            f"{withheld} in its systemReserved, with cpu.reserved in place of its {RESERVED}"
        )
    yield Finding(_CHECK, WARNING, message, remedy)


def _largest_pod(allocatable: int, pools: Pools) -> Iterator[Finding]:
    kept = pools.kept_shared(settings.EXCLUSIVE)
    pooled = sum(pool.least for pool in pools.named.values())
    most = max(pools.pinnable(settings.EXCLUSIVE).bit_count() - kept - pooled, 0)
    causes = [f"cpu.min_shared = {kept}"] if kept else []
    if pooled:
        causes.append(f"the named pools keep {counted(pooled, 'CPU')}")
    if causes and allocatable // 1000 > most:
        message = (
            f"it admits Guaranteed pods with {counted(allocatable // 1000, 'CPU')} in all, but bayplan "
            f"pins at most {most} and refuses the rest, since {' and '.join(causes)}"
        )
        remedy = f"keep their requests to {most}, or annotate a pod that needs more with cpus.bayplan: shared"
        yield Finding(_CHECK, WARNING, message, remedy)
