"""What must hold after every step, by the manual. It knows nothing of how the agent decides."""

import math
from collections import defaultdict

from tests.harm.kernel_files import NODES
from tests.harm.manifests import KATA
from tests.harm.observation import DISCARDED, dues_of
from tests.harm.pool_oracle import PoolOracle
from tests.harm.requests import misfits

_LACKS_CPUS = "needs_restart", "cpus_offline", "resize_not_followed", "pod_cpus_missing"
_NOT_PINNED = *_LACKS_CPUS, "sandbox_not_confined", "no_shared_cpus"
_TOO_FEW_CPUS = "requests_do_not_fit", "no_shared_cpus"


class Oracle:
    def __init__(self, first):
        self._before = self._now = first
        self._pins = defaultdict(set)  # by pod, each value that cpu.pin has had in its life
        self._ever_owned = defaultdict(frozenset)  # by pod
        self._misfits_before, self._was_resizing = [], set()
        self._of_pools = PoolOracle(first)

    def check(self, step, now):
        self._before, self._now, self._step = self._now, now, step
        for name in now.pods:
            self._pins[name].add(now.configuration.pin)
        self._misfits = misfits(now, now.pods.values())
        for pod in now.pods.values():
            self._check_pod_limit(pod)
            self._check_machine(pod)
            self._check_exclusive(pod)
        for workload in now.workloads:
            self._check_limit_and_request(workload)
            self._check_pinned(workload)
            self._check_layout(workload)
            self._check_not_moved(workload)
        self._check_pool()
        self._of_pools.check(step, now)
        self._check_requests()
        self._check_memory()
        self._check_refusals()
        for entry in now.entries:
            assert self._has_cause(entry) or self._of_pools.explains(entry), f"{entry} has no cause"
        for pod in now.pods.values():
            self._ever_owned[pod.name] |= now.own_cpus(pod)
        self._misfits_before = self._misfits
        self._was_resizing = {pod.name for pod in now.pods.values() if pod.before_resize}

    # Limits and requests

    def _check_pod_limit(self, pod):
        workloads = self._now.of(pod)
        limits = [it.total.limit + it.overhead if it.total.limit else math.inf for it in pod.versions]
        if not workloads:
            return
        cpus, quota = frozenset().union(*(each.cpus for each in workloads)), workloads[0].pod_quota
        by_cpuset = defaultdict(int)
        for each in workloads:
            by_cpuset[each.cpus] = min(by_cpuset[each.cpus] + each.can_use, 1000 * len(each.cpus))
        can_use = min(quota, 1000 * len(cpus), sum(by_cpuset.values()))
        assert can_use <= max(limits), f"pod {pod.name} can use {can_use}m, which is above its limit"
        assert quota >= min(limits), f"pod {pod.name} has a quota of {quota}m, which is below its limit"

    def _check_limit_and_request(self, workload):
        limits = [size.limit or math.inf for size in workload.sizes]
        if not workload.pod.manifest.virtual:  # there only the pod is bounded, with bayplan or without
            assert workload.can_use <= max(limits), f"{workload} can use more than its limit"
        assert workload.quota >= min(limits), f"{workload} has a quota below its limit"

    def _check_machine(self, pod):
        if pod.manifest.handler == KATA:
            size, limits = (
                self._now.machine_sizes[pod.name],
                (it.actuated.limit for it in pod.running.values()),
            )
            assert size == sum(limits), (
                f"the machine of {pod.name} has {size}m, and not its containers' limits"
            )

    def _check_requests(self):
        now = self._now
        for cpus, requested, pods in self._misfits:
            lost_cpus = any(
                any(each.cpus - now.shared for each in now.of(pod))
                and now.lists(*_LACKS_CPUS, *_after_lost_reply(now), pod=pod)
                for pod in pods
            )
            is_listed = lost_cpus or (cpus & now.shared and now.lists(*_TOO_FEW_CPUS))
            assert is_listed, (
                f"{requested}m are requested on CPUs {sorted(cpus)}, and the list does not say so"
            )
        actor = now.pods.get(self._step.pod)
        if actor and self._only_takes_new_cpus(actor) and not self._misfits_before:
            others = [pod for pod in now.pods.values() if pod is not actor]
            assert not misfits(now, others), f"{actor.name} has taken CPUs that other pods have requested"

    def _only_takes_new_cpus(self, pod):
        """A restart onto former CPUs is never refused, and one step may hold that and a resize."""
        former, earlier = self._ever_owned[pod.name], {each.id for each in self._before.workloads}
        returned = any(
            it.id not in earlier and it.own_cpus and it.own_cpus <= former - self._before.own_cpus(pod)
            for it in self._now.of(pod)
        )
        return self._now.own_cpus(pod) - former and not returned

    def _check_pool(self):
        now = self._now
        if now.has_lost_reply or any(pod.has_failed for pod in now.pods.values()):
            return
        pinned = frozenset().union(*(each.own_cpus for each in now.workloads))
        left = now.online - now.configuration.reserved - pinned - now.pooled
        assert now.shared == left or not left, f"the shared pool is {sorted(now.shared)}, not {sorted(left)}"

    # Exclusive CPUs

    def _may_be_pinned(self, pod, name):
        asks = self._pins[pod.name] != {"opt-in"} or _asks_for_pinning(pod)
        return asks and any(due.count for due in dues_of(pod, name))

    def _must_be_pinned(self, pod, name):
        asks = self._pins[pod.name] == {"guaranteed"} or _asks_for_pinning(pod)
        dues = dues_of(pod, name)
        return asks and all(each.count and each.is_certain for each in dues)

    def _has_its_cpus(self, workload):
        pod = workload.pod
        dues = dues_of(pod, workload.name)
        if workload.cpus != workload.own_cpus or len(workload.cpus) < min(each.count for each in dues):
            return False
        if any(each.are_pod_cpus for each in dues):  # they include those of a container that is not running
            return True
        neighbours = (each for each in self._now.of(pod) if each.name != workload.name)
        is_whole_pod = pod.manifest.pod_level and any(
            it.effective(workload.name).request == it.total.request for it in pod.versions
        )
        return is_whole_pod or not any(each.cpus & workload.cpus for each in neighbours)

    def _check_exclusive(self, pod):
        now, own = self._now, self._now.own_cpus(pod)
        if not own:
            return
        assert any(self._may_be_pinned(pod, name) for name in pod.running), (
            f"{pod.name} runs on CPUs {sorted(own)}, outside its pool"
        )
        assert 1000 * len(own) <= max(version.total.request for version in pod.versions), (
            f"{pod.name} holds CPUs {sorted(own)}, which is more than it requests"
        )
        for other in now.workloads:
            # A virtual pod is moved at once, and the others by the reply that was lost.
            is_ahead = now.has_lost_reply and (pod.manifest.virtual or other.pod.manifest.virtual)
            assert other.pod is pod or is_ahead or not other.cpus & own, (
                f"{other} is on the CPUs of {pod.name}"
            )
        assert not own & now.configuration.reserved or now.lists("pinned_on_reserved", pod=pod), (
            f"{pod.name} is pinned on reserved CPUs, and the list does not say so"
        )

    def _check_pinned(self, workload):
        now, pod, name = self._now, workload.pod, workload.name
        if not self._must_be_pinned(pod, name):
            return
        on_pod_cpus = any(due.are_pod_cpus for due in dues_of(pod, name))
        if not self._has_its_cpus(workload):
            # A virtual pod gets its new CPUs at once, while the discarded reply leaves the pool on them.
            if pod.manifest.virtual and _resize_is_discarded(pod) and workload.cpus - now.shared:
                return
            reasons = *_NOT_PINNED, *_after_lost_reply(now)
            is_listed = now.lists(*reasons, pod=pod, name=None if pod.manifest.pod_level else name)
            assert is_listed or now.lists("no_shared_cpus"), f"{workload} lacks its CPUs, unlisted"
        elif not pod.manifest.virtual:
            keeps_quota = on_pod_cpus and any((pod.before_resize, *pod.manifest.container(name).resources))
            is_throttled = (
                workload.quota < 1000 * len(workload.cpus) if on_pod_cpus else workload.quota < math.inf
            )
            # On another number of CPUs than its limit, only its quota holds it to that.
            keeps_quota |= workload.quota != 1000 * len(workload.cpus) and now.lists(
                "resize_not_followed", "needs_restart", pod=pod, name=name
            )
            assert keeps_quota or not is_throttled, f"{workload} is pinned, and has a quota"
            assert workload.pod_quota == math.inf or now.lists("pod_quota_kept", pod=pod), (
                f"{workload} is pinned, and its pod has a quota, unlisted"
            )

    def _check_layout(self, workload):
        now, pod, cpus = self._now, workload.pod, workload.cpus
        settings = pod.manifest.settings
        if settings.get("cpus") == "reserved":
            is_met = cpus <= now.configuration.reserved or now.lists("group_widened") or now.has_lost_reply
            assert is_met, f"{workload} is outside the reserved pool, unlisted"
        if not (self._must_be_pinned(pod, workload.name) and self._has_its_cpus(workload)):
            return
        if _resize_is_discarded(pod):  # until the kubelet tries again, the list is that of the new CPUs
            return
        is_met = True
        if settings.get("numa") == "single-numa-node":
            is_met = any(cpus <= of_node for of_node in NODES.values())
        elif settings.get("cores") == "whole":
            is_met = _has_whole_cores(now, workload)
        is_listed = now.lists("setting_skipped", "layout_broken", *_NOT_PINNED, pod=pod)
        assert is_met or is_listed, f"{workload} lacks {settings}, unlisted"

    def _check_not_moved(self, workload):
        pod, step = workload.pod, self._step
        earlier = next((each for each in self._before.workloads if each.id == workload.id), None)
        if not earlier or not earlier.own_cpus or earlier.own_cpus == workload.own_cpus:
            return
        had, has = earlier.own_cpus, workload.own_cpus
        is_resized = pod.name in self._was_resizing or step[:2] == ("resize", pod.name)
        is_resized |= self._before.lists("resize_not_followed", pod=pod)
        shares_with_pod = pod.manifest.pod_level or pod.manifest.virtual
        causes = (
            had - self._now.online,
            self._before.lists("cpus_offline", pod=pod),
            self._now.lists("no_shared_cpus"),
            step[:2] == ("release", pod.name),
            is_resized and (had <= has or has <= had),
            pod.manifest.virtual and (self._now.has_lost_reply or self._before.has_lost_reply),
            shares_with_pod and (is_resized or step.pod == pod.name),
        )
        assert any(causes), f"{workload} has been moved from CPUs {sorted(had)}"

    # Memory

    def _check_memory(self):
        for node in NODES:
            for workloads in short_of_memory(self._now, node):
                is_listed = any(self._now.lists("memory_short", pod=each.pod) for each in workloads)
                assert is_listed, f"node {node} cannot hold {workloads}, unlisted"

    # Refusals, and the list

    def _check_refusals(self):
        pod = self._now.pods.get(self._step.pod)
        has_tried = pod and self._step.kind in ("add_pod", "retry", "resize")
        for name, failure in pod.failures.items() if has_tried else ():
            if failure.why == self._step.accident:
                continue
            seems_whole = any(_seems_whole(version.effective(name)) for version in pod.versions)
            is_plain = not (pod.manifest.settings.keys() - {"locality"} or self._may_be_pinned(pod, name))
            if failure.by == "the fallback" and seems_whole:
                continue
            assert not is_plain, f"{pod.name}/{name} is a plain shared container, and has failed: {failure}"
            assert failure.by == "the fallback" or self._now.lists("refusal_loop", pod=pod, name=name), (
                f"{pod.name}/{name} has failed, unlisted: {failure}"
            )

    def _has_cause(self, entry):
        now = self._now
        pod = now.pods.get(entry.pod)
        if not entry.pod:
            return self._node_has_cause(entry.reason)
        if not pod:
            return False
        has_lost_creation = pod.has_failed and now.has_lost_reply
        if pod.before_resize or has_lost_creation or (entry.container and entry.container not in pod.running):
            return True  # the agent cannot know that a creation or a resize has failed elsewhere
        named = [each for each in now.of(pod) if entry.container in ("", each.name)]
        settings = pod.manifest.settings
        match entry.reason:
            case "needs_restart" | "sandbox_not_confined":
                # Adoption counts the CPUs of a container that is down, or has opted out, as pod CPUs.
                if settings.get("cores") == "whole" and not all(_has_whole_cores(now, it) for it in named):
                    return True
                is_unclear = pod.manifest.virtual or len(self._pins[pod.name]) > 1 or not pod.is_settled
                return any(
                    self._may_be_pinned(pod, it.name) and not self._has_its_cpus(it) for it in named
                ) or (pod.manifest.pod_level and is_unclear)
            case "resize_not_followed":
                return any(
                    it.cpus - now.shared and (it.quota < math.inf or pod.manifest.virtual) for it in named
                )
            case "pod_cpus_missing":
                return pod.manifest.pod_level and not all(map(self._has_its_cpus, named))
            case "cpus_offline":
                return len(now.online) < 16 and (
                    pod.manifest.pod_level or not all(map(self._has_its_cpus, named))
                )
            case "pinned_on_reserved":
                reserved = now.configuration.reserved
                return any((it.cpus - now.shared) & reserved for it in named) or reserved - now.online
            case "pod_quota_kept":
                return any(each.pod_quota < math.inf for each in named)
            case "group_widened":
                is_wide = now.has_lost_reply or any(each.cpus >= now.shared for each in named)
                return "numa-scope" in settings and is_wide
            case "memory_short":
                return "numa" in settings and any(len(each.mems) == 1 for each in named)
            case "setting_skipped":
                return settings.keys() - {"cpu-pool", "locality"} or pod.manifest.pages
            case "layout_broken":
                return "cores" in settings
        return False

    def _node_has_cause(self, reason):
        now = self._now
        # The agent counts a creation that has failed elsewhere, and a pod's request before all of it runs.
        any_in_doubt = now.has_lost_reply or any(
            pod.before_resize or (pod.manifest.pod_level and not pod.is_settled) for pod in now.pods.values()
        )
        match reason:
            case "requests_do_not_fit":
                return self._misfits or any_in_doubt
            case "group_widened":
                return any(pod.manifest.settings.get("cpus") == "reserved" for pod in now.pods.values())
            case "no_shared_cpus":
                return now.shared == now.online
        return False


def _after_lost_reply(now):
    return ["cpus_not_effective"] if now.has_lost_reply else []


def _resize_is_discarded(pod):
    """No event tells the agent so."""
    return pod.before_resize and any(failure.why == DISCARDED for failure in pod.failures.values())


def _has_whole_cores(now, workload):
    return {cpu ^ 1 for cpu in workload.cpus} & now.online <= workload.cpus


def _asks_for_pinning(pod):
    """Any setting that needs exclusive CPUs does."""
    return bool(pod.manifest.settings.keys() - {"numa-scope", "cpu-pool", "locality"})


def _seems_whole(size):
    return (size.request or size.limit) % 1000 == 0


def short_of_memory(now, node):
    """For memory and for huge pages, the containers that are bound to this node if it cannot hold them."""
    bound = [each for each in now.workloads if each.mems == {node}]
    memory, pages = 0, 0
    for pod in {each.pod.name: each.pod for each in bound}.values():
        containers = {each.name: pod.running[each.name] for each in bound if each.pod is pod}
        limits = sum(each.actuated.memory for each in containers.values())
        memory += min(limits, pod.manifest.total.memory) - sum(it.used_memory for it in containers.values())
        pages += sum(pod.manifest.container(name).pages - it.used_pages for name, it in containers.items())
    if memory > now.files.free_memory(node):
        yield bound
    if pages > now.files.free_pages(node):
        yield [each for each in bound if each.pod.manifest.pages]
