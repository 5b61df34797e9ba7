"""The oracle's checks of named pools and locality, by docs/pools.md.

After a reply has been lost, the agent counts a creation or a resize that the kernel does not show. So until
the kubelet has tried again, only what harms a container is checked, and no cause is asked for.
"""

import math
from collections import defaultdict

from tests.harm.kernel_files import CACHES, NODES
from tests.harm.manifests import GUARANTEED
from tests.harm.observation import dues_of
from tests.harm.requests import misfits, most_requested

UNITS = {"socket": list(NODES.values()), "numa-node": list(NODES.values()), "cache": CACHES}
_CHANGE_NOTHING = "lose_checkpoint", "restart_agent"


class PoolOracle:
    def __init__(self, first):
        self._before = self._now = first
        self._was_in_doubt = self._is_in_doubt = False
        self._units = {}  # by container id, the unit that it was last seen on
        self._ever_owned = defaultdict(frozenset)  # by pod

    def check(self, step, now):
        self._before, self._now, self._step = self._now, now, step
        self._was_in_doubt = self._is_in_doubt
        self._is_in_doubt = now.has_lost_reply or any(map(_is_resized_in_part, now.pods.values()))
        for pod in now.pods.values():
            self._ever_owned[pod.name] |= now.own_cpus(pod)
        for workload in now.workloads:
            if is_member(workload):
                self._check_alone_in_pool(workload)
            if is_member(workload) or locality_of(now, workload):
                self._check_memory_and_quota(workload)
        self._check_nobody_has_moved()
        if now.has_lost_reply:
            return
        self._note_units()
        for workload in now.workloads:
            self._check_cpus(workload)
        for name in now.configuration.pools:
            self._check_size(name)
            self._check_shrinking(name)
        assert now.pools.keys() <= now.configuration.pools.keys(), "a pool that was removed has CPUs"
        assert sum(map(len, now.pools.values())) == len(now.pooled), "two pools have a CPU in common"
        self._check_growth()
        self._check_refusals()

    def explains(self, entry):
        """Whether this problem has a cause in a named pool or a locality."""
        now = self._now
        if entry.reason == "pool_size_wrong":
            return self._is_in_doubt or any(map(self._has_cause_for_size, now.configuration.pools))
        pod = now.pods.get(entry.pod)
        named = [each for each in now.of(pod) if entry.container in ("", each.name)]
        members = [each for each in named if is_member(_in_sandbox(each))]
        match entry.reason:
            case "group_widened" if members:
                return self._is_in_doubt or self._has_cause_to_widen(pod.manifest.pool)
            case "group_widened":
                local = [each for each in named if locality_of(now, _in_sandbox(each))]
                return any(now.has_lost_reply or each.cpus >= now.shared for each in local)
            case "setting_skipped" if members:
                return pod.manifest.pool not in now.configuration.pools
            case "needs_restart" if pod.manifest.virtual and "numa" in pod.manifest.settings:
                # It was adopted beside a local container, whose memory is not bound.
                locality = pod.manifest.settings.get("locality", now.configuration.locality)
                return locality != "machine" and any(each.mems == NODES.keys() for each in named)
            case "sandbox_not_confined":
                return members and pod.manifest.virtual and (now.has_lost_reply or now.own_cpus(pod))
        return False

    # Where containers run

    def _check_alone_in_pool(self, member):
        """By the kernel alone, so this also holds while a reply is lost."""
        now, name = self._now, member.pod.manifest.pool
        if not now.has_lost_reply:
            return  # `_check_cpus` is stricter
        was_wide = any(
            each.id == member.id and each.cpus & self._before.shared for each in self._before.workloads
        )
        if was_wide or name not in now.configuration.pools or now.lists("group_widened", pod=member.pod):
            return
        for other in now.workloads:
            # A virtual pod is moved at once, and the others by the reply that was lost.
            is_ahead = member.pod.manifest.virtual or other.pod.manifest.virtual
            assert other.pod.manifest.pool == name or is_ahead or not other.cpus & member.cpus, (
                f"{other} is on the CPUs of {member}"
            )

    def _check_cpus(self, workload):
        now, pod = self._now, workload.pod
        own_pool = now.pools.get(pod.manifest.pool, frozenset())
        may_use = own_pool if is_member(workload) or pod.manifest.virtual else frozenset()
        assert not workload.cpus & now.pooled - may_use, f"{workload} is on the CPUs of a pool"
        if pod.manifest.virtual and now.own_cpus(pod):  # its whole sandbox has one cpuset
            is_mixed = any(map(is_member, now.of(pod)))
            assert not is_mixed or now.lists("sandbox_not_confined", pod=pod), (
                f"{workload} is mixed, unlisted"
            )
        elif is_member(workload):
            self._check_member(workload, own_pool)
        elif locality_of(now, workload):
            self._check_local(workload)
        elif not (workload.is_pinned or _is_placed_otherwise(pod)):
            assert workload.cpus == now.shared, f"{workload} is not on the whole shared pool"

    def _check_member(self, member, cpus):
        now, pod = self._now, member.pod
        if pod.manifest.pool not in now.configuration.pools:
            assert member.cpus == now.shared, f"{member} has lost its pool, and is not on the shared pool"
            assert now.lists("setting_skipped", pod=pod, name=member.name), f"{member} has no pool, unlisted"
        elif now.lists("group_widened", pod=pod, name=member.name):
            assert member.cpus == cpus | now.shared, f"{member} is listed as widened, and is not"
        else:
            assert member.cpus == cpus, f"{member} is not on the CPUs of its pool, unlisted"

    def _check_memory_and_quota(self, workload):
        now, pod = self._now, workload.pod
        if now.has_lost_reply and any(due.count for due in dues_of(pod, workload.name)):
            return  # it may be on its way to CPUs of its own
        if pod.manifest.virtual and now.own_cpus(pod):
            return
        assert workload.mems == NODES.keys(), f"{workload} has bound memory"
        limits = [size.limit or math.inf for size in workload.sizes]
        assert pod.manifest.virtual or workload.quota in limits, f"{workload} has lost its quota"

    def _check_nobody_has_moved(self):
        before, now = self._before, self._now
        if self._step.kind not in _CHANGE_NOTHING or self._was_in_doubt:
            return
        for had, has in zip(before.workloads, now.workloads, strict=True):
            is_pinned = before.own_cpus(had.pod) and had.pod.manifest.virtual  # Kata writes that cpuset too
            assert is_pinned or had.cpus == has.cpus, f"{has} has been moved from CPUs {sorted(had.cpus)}"

    # The size of a pool

    def _members(self, name):
        named = (each for each in self._now.workloads if each.pod.manifest.pool == name)
        return [each for each in named if is_member(_in_sandbox(each))]

    def _spare(self, without_pool=""):
        """The least that the shared pool has beyond what it must keep."""
        now = self._now
        sharing = [
            each
            for each in now.workloads
            if (each.cpus & now.shared or each.pod.manifest.overhead)
            and not (is_member(each) and each.pod.manifest.pool == without_pool)
        ]
        needed = max(math.ceil(most_requested(sharing) / 1000), now.configuration.min_shared)
        return len(now.shared - now.configuration.reserved) - needed

    def _claimed(self):
        """The shared CPUs that may be kept for a restart."""
        return self._now.shared & frozenset().union(*(self._ever_owned[name] for name in self._now.pods))

    def _could_grow(self, name):
        now, configured = self._now, self._now.configuration.pools[name]
        return (
            _free_for(now, configured) - self._claimed()
            and self._spare(name) > len(self._claimed())
            and not 0 < configured.max <= len(now.pools[name])
        )

    def _check_size(self, name):
        now, configured, members = self._now, self._now.configuration.pools[name], self._members(name)
        cpus, least = now.pools[name], len(configured.cpus) or configured.min
        assert cpus <= now.online - now.configuration.reserved, f"pool {name} has CPUs that are not for pods"
        assert not configured.cpus or cpus <= configured.cpus, f"pool {name} has other CPUs than its own"
        is_within = least <= len(cpus) <= (configured.max or math.inf)
        assert is_within or now.lists("pool_size_wrong"), f"pool {name} has {len(cpus)} CPUs, unlisted"
        assert is_within or self._is_in_doubt or self._has_cause_for_size(name), (
            f"pool {name} has {len(cpus)} CPUs for no cause"
        )
        if not (members or self._is_in_doubt):
            assert len(cpus) <= least + bool(least), f"pool {name} is empty, and has more than its min"

    def _has_cause_for_size(self, name):
        configured, count = self._now.configuration.pools[name], len(self._now.pools[name])
        if count < (len(configured.cpus) or configured.min):
            return not self._could_grow(name)
        return 0 < configured.max < count <= math.ceil(most_requested(self._members(name)) / 1000)

    def _has_cause_to_widen(self, name):
        if name not in self._now.configuration.pools:
            return False
        count = len(self._now.pools[name])
        return (not count or most_requested(self._members(name)) > 1000 * count) and not self._could_grow(
            name
        )

    def _check_shrinking(self, name):
        before, now, step = self._before, self._now, self._step
        had, configured = before.pools.get(name, frozenset()), now.configuration.pools[name]
        lost = had & now.online - now.configuration.reserved - now.pools[name]
        stayed = {each.id for each in self._members(name)} & {
            it.id for it in before.workloads if is_member(it)
        }
        if not (lost and stayed) or self._was_in_doubt or self._is_in_doubt:
            return
        actor, fixed = now.pods.get(step.pod), _fixed(now)
        has_layout = actor and actor.manifest.settings.keys() & {"cores", "numa", "numa-scope", "numa-spread"}
        causes = (
            configured != before.configuration.pools[name],
            lost <= fixed - configured.cpus,
            0 < configured.max < len(had),
            self._spare() - len(self._claimed()) < len(lost) + 1,  # a core is not split without need
            lost - now.shared and (has_layout or step.kind == "hotplug" or fixed & now.shared),
            step.accident and actor and actor.failures,  # the agent has made room for one that has failed
        )
        assert any(causes), f"pool {name} has given up CPUs {sorted(lost)} for no cause"

    def _check_growth(self):
        """Only for a restart does a pool take CPUs that the shared containers have requested."""
        before, now = self._before, self._now
        actor = now.pods.get(self._step.pod)
        if len(now.pooled) <= len(before.pooled) or self._was_in_doubt or (actor and actor.ended):
            return
        others = [pod for pod in now.pods.values() if pod is not actor]
        if before.shared - now.shared <= now.pooled and not before.lists("requests_do_not_fit"):
            is_short = any(cpus <= now.shared for cpus, _, _ in misfits(now, others))
            assert not is_short, "a pool has taken CPUs that other pods have requested"

    def _check_refusals(self):
        now, pod = self._now, self._now.pods.get(self._step.pod)
        if not pod or self._step.kind not in ("add_pod", "retry", "resize") or self._step.accident:
            return
        manifest, configured = pod.manifest, now.configuration.pools.get(pod.manifest.pool)
        if not (pod.failures and configured) or "cpus" in manifest.settings:
            return
        if manifest.pod_level and pod.before_resize:
            return  # in a resize, nothing may show that its containers' requests are the pod's own
        others = [each for each in self._members(manifest.pool) if each.pod is not pod]
        asked = most_requested(others) + max(max(it.total[:2]) for it in pod.versions)
        if now.pools[manifest.pool] - self._before.pools[manifest.pool] and pod.ended:
            return  # a later container of the pod has restarted, for which the pool takes more
        missing = max(math.ceil(asked / 1000), 1) - len(now.pools[manifest.pool])
        has_room = missing <= max(min(self._spare(manifest.pool), len(_free_for(now, configured))), 0)
        is_allowed = asked <= 1000 * (len(configured.cpus) or configured.max or math.inf)
        assert not (has_room and is_allowed), f"{pod.name} has failed, and its pool has room: {pod.failures}"

    # Locality

    def _note_units(self):
        """Nothing but the checkpoint says which unit a widened container has."""
        now = self._now
        if self._step.kind == "lose_checkpoint":
            self._units = {}
        self._units = {
            each.id: self._units[each.id]
            for each in now.workloads
            if each.id in self._units and locality_of(now, each)
        }

    def _check_local(self, workload):
        now, pod = self._now, workload.pod
        units = UNITS.get(locality_of(now, workload))
        if not units:  # it is to be near its devices, and has none
            assert workload.cpus == now.shared, f"{workload} is not on the whole shared pool"
            return
        is_listed = now.lists("group_widened", pod=pod, name=None if pod.manifest.virtual else workload.name)
        if not is_listed and (unit := next((it for it in units if workload.cpus == it & now.shared), None)):
            if workload.cpus != now.shared:
                assert self._units.setdefault(workload.id, unit) == unit, f"{workload} has changed its unit"
                for other in now.of(pod):
                    assert self._units.get(other.id, unit) == unit, f"{workload} is not on its pod's unit"
            return
        assert workload.cpus == now.shared, f"{workload} is neither on one unit nor on the whole shared pool"
        is_sidecar = any((size.request or size.limit) < 1000 for size in workload.sizes)
        assert is_listed or (is_sidecar and now.own_cpus(pod)), f"{workload} is widened, unlisted"
        possible = [self._units[workload.id]] if workload.id in self._units else units
        assert self._is_in_doubt or any(self._is_full(unit, workload) for unit in possible), (
            f"{workload} is widened, and there is room on its unit"
        )

    def _is_full(self, unit, workload):
        """Whether its request may not fit on the unit, or on the CPUs of others that include some of it."""
        now = self._now
        wanted = now.of(workload.pod) if workload.pod.manifest.virtual else [workload]
        # The cpuset of a virtual pod is wide if that of one container is.
        confined = [
            each
            for each in now.workloads
            if each not in wanted and (not each.cpus >= now.shared or _may_be_mixed(now, each.pod))
        ]
        around = [unit, *(it for it in NODES.values() if it & unit)]
        for cpus in (it & now.shared for it in around):
            others = [each for each in confined if each.cpus & cpus]
            is_in_use = cpus <= unit or any(
                each.cpus & unit and each.cpus & now.shared - unit for each in others
            )
            if is_in_use and most_requested(others) + most_requested(wanted) > 1000 * len(cpus):
                return True
        return not unit & now.shared


def _may_be_mixed(now, pod):
    return pod.manifest.virtual and len(pod.running) > 1 and (now.own_cpus(pod) or _is_placed_otherwise(pod))


def _fixed(now):
    return frozenset().union(*(each.cpus for each in now.configuration.pools.values()))


def _free_for(now, pool):
    return now.shared & pool.cpus if pool.cpus else now.shared - _fixed(now)


def is_member(workload):
    return workload.pod.manifest.pool and not workload.is_pinned


def locality_of(now, workload):
    """Empty unless it is a local container."""
    manifest = workload.pod.manifest
    locality = manifest.settings.get("locality", now.configuration.locality)
    if locality == "machine" or manifest.pool or workload.is_pinned or _is_placed_otherwise(workload.pod):
        return ""
    return locality


def _in_sandbox(workload):
    """The cpuset of a virtual pod does not show which of its containers is the pinned one."""
    may_share = workload.pod.manifest.virtual and len(workload.pod.running) > 1
    return workload._replace(is_pinned=False) if may_share else workload


def _is_placed_otherwise(pod):
    settings = pod.manifest.settings
    return settings.get("cpus") == "reserved" or ("numa-scope" in settings and pod.manifest.qos == GUARANTEED)


def _is_resized_in_part(pod):
    """The agent may have granted a resize that has failed elsewhere."""
    return pod.before_resize is not None
