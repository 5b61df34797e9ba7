"""Advice on the kernel's work that only a boot parameter can move off pinned CPUs. No I/O."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agent.doctor.findings import ADVICE, Finding
from agent.host import command_line
from agent.host.command_line import DOMAIN, ISOLCPUS, MANAGED_IRQ, NOHZ, NOHZ_FULL, RCU_NOCBS, Parameter
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy.config import Config
from agent.policy.values import listed
from agent.topology import cpulist
from agent.topology.cpulist import Mask, named

_CHECK = "boot"
_BOOT_CPU: Mask = 1  # it keeps the time, so the kernel takes it out of nohz_full=
_OWN_LISTS_SINCE = (5, 18)  # before that, nohz_full= and every isolcpus= must have the same list


class Boot(NamedTuple):
    command_line: str
    last_cpu: int  # the highest possible one
    can_stop_tick: bool  # the kernel has CONFIG_NO_HZ_FULL


class _Work(NamedTuple):
    """A set of CPUs for each kind of work."""

    tick: Mask
    rcu: Mask
    managed_irq: Mask

    @property
    def described(self) -> str:
        by_cpus: dict[Mask, list[str]] = {}
        for kind, cpus in zip(("the tick", "RCU callbacks", "managed interrupts"), self, strict=True):
            if cpus:
                by_cpus.setdefault(cpus, []).append(kind)
        return ", and ".join(f"{listed(kinds, 'and')} on {named('CPU', it)}" for it, kinds in by_cpus.items())


def is_wanted(config: Config, grants: Iterable[Grant]) -> bool:
    """Whether the node uses or permits kernel_work = off."""
    return (
        "kernel-work" in config.tuning.allow
        or any(profile.settings.get("kernel_work") is False for profile in config.profiles.values())
        or any(not grant.request.tuned.kernel_work for grant in grants)
    )


def findings(boot: Boot, version: tuple[int, ...], pools: Pools) -> Iterator[Finding]:
    """There are none if this boot has it all. `version` is the kernel's, and empty if it is not known."""
    machine, present = pools.machine, command_line.parse(boot.command_line, boot.last_cpu)
    host = _host_cpus(pools)
    quiet = (pools.ordinary | pools.isolated) & ~host & ~_BOOT_CPU & ~_keeping_kernel_work(pools)
    one_list = _needs_one_list(version, pools)
    free = _free_now(boot, pools, present, one_list=one_list)
    lacking = _Work(*(quiet & ~cpus for cpus in free))

    if lacking.tick and not boot.can_stop_tick:
        message = f"this kernel cannot stop the tick on {named('CPU', lacking.tick)}"
        remedy = "use a kernel with CONFIG_NO_HZ_FULL; rcu_nocbs= needs that or CONFIG_RCU_NOCB_CPU"
        yield Finding(_CHECK, ADVICE, message, remedy)
        lacking = lacking._replace(tick=0)

    # The list that turns balancing off must not grow, since shared containers run on the other CPUs.
    unbalanced = (each.cpus for each in present if _is_unbalancing(each, pools))
    fixed = next(unbalanced, machine.isolated) if one_list else 0
    if fixed and any(beyond := _Work(lacking.tick & ~fixed, 0, lacking.managed_irq & ~fixed)):
        message = f"this kernel leaves {beyond.described}, as it takes no other list than that of isolcpus="
        remedy = 'use Linux 5.18 or later, or give cpus = "isolated" to the containers with kernel-work off'
        yield Finding(_CHECK, ADVICE, message, remedy)
        lacking = lacking._replace(tick=lacking.tick & fixed, managed_irq=lacking.managed_irq & fixed)

    if any(lacking):
        lists = _lists(present, free, lacking, host, fixed, one_list=one_list)
        advised = _parameters(boot, pools, present, lists)
        message = f"kernel-work=off leaves {lacking.described}; only boot parameters move that work"
        yield Finding(_CHECK, ADVICE, message, "; ".join(_remedy(pools, present, advised, lacking, host)))


def _keeping_kernel_work(pools: Pools) -> Mask:
    """Nothing is pinned on a fixed pool's CPUs, so only the pool's own setting counts there."""
    return cpulist.union(pool.cpus for pool in pools.named.values() if pool.tuning.kernel_work)


def _host_cpus(pools: Pools) -> Mask:
    """Those that are to do the work. The kernel needs one that has its tick and is balanced."""
    machine = pools.machine
    balanced = machine.online & ~machine.isolated
    first_core = machine.with_siblings(balanced & -balanced) & balanced
    return pools.reserved & balanced or pools.pinned_last or first_core


def _needs_one_list(version: tuple[int, ...], pools: Pools) -> bool:
    """A kernel that runs with two lists has a backport, whatever its version."""
    isolated, tickless = pools.machine.isolated & ~_BOOT_CPU, pools.machine.tickless
    has_two = bool(isolated and tickless) and isolated != tickless
    return bool(version) and version < _OWN_LISTS_SINCE and not has_two


def _is_unbalancing(parameter: Parameter, pools: Pools) -> bool:
    """One that the kernel has ignored does not count, so that no advice puts it into effect."""
    return parameter.stops_balancing and bool(parameter.cpus & pools.machine.isolated)


def _free_now(boot: Boot, pools: Pools, present: list[Parameter], *, one_list: bool) -> _Work:
    """Sysfs shows the CPUs without a tick. Only the command line tells of the other two."""
    tickless = pools.machine.tickless
    # The kernel ignores the whole parameter if it lacks one of its flags, or if its list is in conflict.
    taken = [
        each
        for each in present
        if each.name != RCU_NOCBS and each.cpus and (boot.can_stop_tick or not each.stops_tick)
    ]
    taken = [each for each in taken if not one_list or each.cpus == taken[0].cpus]
    managed = next((each.cpus for each in taken if MANAGED_IRQ in each.flags), 0)
    return _Work(tickless, tickless | _offloaded(present), managed)  # nohz_full= implies rcu_nocbs=


def _offloaded(present: list[Parameter]) -> Mask:
    return next((each.cpus for each in reversed(present) if each.name == RCU_NOCBS), 0)


def _lists(
    present: list[Parameter], free: _Work, lacking: _Work, host: Mask, fixed: Mask, *, one_list: bool
) -> _Work:
    """The new list for each kind of work. Empty where its parameter can stay as it is."""

    def leaving_host(cpus: Mask) -> Mask:
        return cpus if host & ~cpus else cpus & ~host

    # The command line also has the CPUs that are offline.
    tickless = free.tick | next((it.cpus for it in present if it.stops_tick and it.cpus & free.tick), 0)
    tick = leaving_host(tickless | lacking.tick) if lacking.tick else 0
    managed = leaving_host(free.managed_irq | lacking.managed_irq) if lacking.managed_irq else 0
    if one_list and (tick or managed):
        common = fixed or leaving_host(tick | managed | tickless | free.managed_irq)
        tick = common if tick or tickless not in (0, common) else 0
        managed = common if managed or free.managed_irq not in (0, common) else 0
    rcu = _offloaded(present) | free.rcu | lacking.rcu if lacking.rcu else 0
    return _Work(tick, rcu, managed)


def _parameters(boot: Boot, pools: Pools, present: list[Parameter], lists: _Work) -> list[Parameter]:
    """The flags of one isolcpus= share its list. So a flag that needs another gets a parameter of its own."""
    replaced_names = {NOHZ_FULL: lists.tick, RCU_NOCBS: lists.rcu}
    replaced_flags = {NOHZ: lists.tick or not boot.can_stop_tick, MANAGED_IRQ: lists.managed_irq}
    kept = []
    for each in present:
        if not any(map(replaced_flags.get, each.flags)):
            kept += [] if replaced_names.get(each.name) else [each]
            continue
        flags = [flag for flag in each.flags if not replaced_flags.get(flag)]
        if not _is_unbalancing(each, pools):
            flags = [flag for flag in flags if flag != DOMAIN]
        if each.cpus and {NOHZ, DOMAIN, MANAGED_IRQ} & set(flags):
            kept.append(command_line.make(ISOLCPUS, each.cpus, *flags))
    added = (
        command_line.make(NOHZ_FULL, lists.tick),
        command_line.make(RCU_NOCBS, lists.rcu),
        command_line.make(ISOLCPUS, lists.managed_irq, MANAGED_IRQ),
    )
    # An isolcpus= that the kernel has ignored could take effect once another parameter has changed.
    kept = [each for each in kept if not each.stops_balancing or _is_unbalancing(each, pools)]
    return [*kept, *(each for each in added if each.cpus)]


def _remedy(
    pools: Pools, present: list[Parameter], advised: list[Parameter], lacking: _Work, host: Mask
) -> Iterator[str]:
    old, new = ([each.text for each in line] for line in (present, advised))
    if sorted(old) == sorted(new):
        yield f"the kernel has not followed `{' '.join(old)}`; `journalctl -k` says why"
        return
    yield f"boot with `{' '.join(new)}`" + (f" in place of `{' '.join(old)}`" if old else "")
    if not pools.reserved:
        yield f"reserve {named('CPU', host)} too, where that work goes"
    if _BOOT_CPU & (pools.ordinary | pools.isolated) & ~host:
        yield "CPU 0 is left out, since the boot CPU keeps its tick"
    if shared := lacking.tick & pools.ordinary:
        yield f"nohz_full= makes system calls slower on {named('CPU', shared)}, for shared containers too"
    elif lacking.tick:
        yield f"nohz_full= makes system calls slower on {named('CPU', lacking.tick)}"
