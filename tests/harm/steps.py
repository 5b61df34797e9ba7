"""What can happen to a node. Each step returns a `Step`, or None if there is nothing that it could act on."""

import contextlib

from agent.errors import Refusal
from tests.harm import random_pods
from tests.harm.kernel_files import ALL_CPUS, parse
from tests.harm.manifests import GIB, GUARANTEED, INIT
from tests.harm.node import Pool
from tests.harm.observation import WITNESS, Step
from tests.harm.relay import ACCIDENTS

_CONFIGURATIONS = {
    "reserved": [frozenset(cpus) for cpus in ({0, 1}, {0}, {0, 1, 2, 3}, {0, 1, 8, 9})],
    "min_shared": [1, 2, 4],
    "shared_by": ["slices", "updates"],
    "pin": ["guaranteed", "guaranteed", "opt-in"],
}
# Any two are valid together, whatever else is configured.
_POOLS = {
    "batch": [Pool(), Pool(min=1), Pool(min=2, max=6), Pool(max=3), Pool(min=4), Pool(frozenset({4, 5, 6}))],
    "media": [
        Pool(),
        Pool(min=1, max=2),
        Pool(max=8),
        *(Pool(parse(it)) for it in ("12-15", "14-15", "7,10-11")),
    ],
}


class Steps:
    def __init__(self, node, chance):
        self._node, self._kubelet, self._chance = node, node.kubelet, chance
        self._pods_made = 0
        self._weights = WEIGHTS | POOL_WEIGHTS if node.kind.has_pools else WEIGHTS

    def take_any(self):
        while True:
            (kind,) = self._chance.choices(list(self._weights), list(self._weights.values()))
            if step := kind(self):
                return step

    # The kubelet's steps, any of which may meet with an accident

    def add_pod(self):
        manifest = random_pods.manifest(self._chance, f"p{self._pods_made}")
        if self._node.kind.has_pools:
            manifest = random_pods.with_pool_or_locality(self._chance, manifest)
        if not self._kubelet.admits(manifest):
            return None
        self._pods_made += 1
        with self._accident() as accident:
            self._kubelet.sync(self._kubelet.add(manifest))
        return Step("add_pod", manifest.name, accident, manifest)

    def delete_pod(self):
        if not (pod := self._pod(lambda _: True)):
            return None
        with self._accident() as accident:
            self._kubelet.delete(pod)
        return Step("delete_pod", pod.name, accident)

    def crash(self):
        """The container stays down until `retry`."""
        if not (pod := self._pod(lambda pod: pod.running)):
            return None
        name = self._chance.choice(list(pod.running))
        with self._accident() as accident:
            self._kubelet.end(pod, name)
        return Step("crash", pod.name, accident, name)

    def retry(self):
        if not (pod := self._pod(lambda pod: not pod.is_settled)):
            return None
        was_resizing = pod.before_resize
        with self._accident() as accident:
            self._kubelet.sync(pod)
        if was_resizing:
            self._check_if_no_event_tells(pod, was_resizing)
        return Step("retry", pod.name, accident)

    def resize(self):
        pod = self._pod(lambda pod: pod.is_settled)
        old, new = (pod.manifest, random_pods.resized(self._chance, pod.manifest)) if pod else (None, None)
        return self._resize(pod, old, new) if new and self._kubelet.admits(new) else None

    def fill_node(self):
        """A container takes all that the kubelet admits, which bayplan may well have to refuse."""
        pod = self._pod(lambda pod: pod.is_settled and pod.manifest.qos == GUARANTEED)
        if not pod or pod.manifest.pod_level:
            return None
        old, (name, had, *_) = pod.manifest, pod.manifest.lasting[-1]
        sizes = (had._replace(request=size, limit=size) for size in range(14_000, had.request, -1000))
        new = next(filter(self._kubelet.admits, (old.with_resources(name, size) for size in sizes)), None)
        return self._resize(pod, old, new) if new else None

    def _resize(self, pod, old, new):
        with self._accident() as accident:
            self._kubelet.resize(pod, new)
        self._check_if_no_event_tells(pod, old)
        return Step("resize", pod.name, accident, (new.pod_level, new.containers))

    def _check_if_no_event_tells(self, pod, old):
        """Older runtimes report nothing if only the pod's cgroup changes, so that waits for the check."""
        only_pod = all(old.effective(name)[:2] == pod.manifest.effective(name)[:2] for name in pod.running)
        if only_pod and old.total != pod.manifest.total and not self._node.runtime.sends_update_pod:
            self._node.check_periodically()

    def _pod(self, fits):
        pods = [pod for pod in self._kubelet.pods.values() if pod.name != WITNESS and fits(pod)]
        return self._chance.choice(pods) if pods else None

    @contextlib.contextmanager
    def _accident(self):
        accident = self._chance.choice(ACCIDENTS) if self._chance.random() < 0.3 else ""
        with self._node.accident(accident):
            yield accident

    # The workloads' steps

    def use_memory(self):
        """On one of its nodes: up to its limit, or with no limit most of what is free."""
        pod = self._chance.choice(list(self._kubelet.pods.values()))
        names = [name for name in pod.running if pod.manifest.container(name).role != INIT]
        if not names or (pod.manifest.pod_level and len(pod.manifest.lasting) > 1):
            return None
        name, kernel = self._chance.choice(names), self._node.kernel
        container = pod.running[name]
        node = self._chance.choice(sorted(kernel.files.mems(container.cgroup)))
        room = max(kernel.files.free_memory(node) - self._chance.choice((1, 2, 4)) * GIB, 0)
        limit = container.actuated.memory
        size = min(limit - container.used_memory, room) if limit else room
        pages = min(pod.manifest.container(name).pages - container.used_pages, kernel.files.free_pages(node))
        if not (size or pages):
            return None
        kernel.memory.fill(container.cgroup, node, size)
        kernel.memory.map_pages(container.cgroup, node, pages)
        container.used_memory += size
        container.used_pages += pages
        return Step(
            "use_memory", pod.name, detail=f"{name}: {size / GIB:g}Gi and {pages} pages on node {node}"
        )

    def crowd_node(self):
        """The witness has no limit, and takes nearly all of a node that a strict policy keeps a pod on."""
        if not (pod := self._pod(lambda pod: pod.running and "numa" in pod.manifest.settings)):
            return None
        kernel, witness = self._node.kernel, self._kubelet.pods[WITNESS].running["app"]
        node, *others = kernel.files.mems(self._chance.choice(list(pod.running.values())).cgroup)
        size = kernel.files.free_memory(node) - GIB // 8
        if others or size <= 0:
            return None
        kernel.memory.fill(witness.cgroup, node, size)
        return Step("crowd_node", detail=node)

    # The operator's and the machine's steps

    def hotplug(self):
        online = self._node.kernel.files.online()
        offline = sorted(ALL_CPUS - online)
        comes_back = self._chance.random() < len(offline) / 3
        cpu = self._chance.choice(offline if comes_back else sorted(online - {0}))
        self._node.set_online(online ^ {cpu})
        return Step("hotplug", detail=f"CPU {cpu} {'online' if comes_back else 'offline'}")

    def configure(self):
        key = self._chance.choice(list(_CONFIGURATIONS))
        value = self._chance.choice(_CONFIGURATIONS[key])
        self._node.configure(self._node.configuration._replace(**{key: value}))
        self._node.check_periodically()  # nothing watches the files, so an edit waits for this or an event
        return Step("configure", detail=f"{key} = {value}")

    def configure_pool(self):
        """Adds, changes or removes one. A pool that has been removed is likely to come back soon."""
        pools = dict(self._node.configuration.pools)
        name = self._chance.choice([it for it in _POOLS if it not in pools] or list(_POOLS))
        if name in pools and self._chance.random() < 0.3:
            del pools[name]
        else:
            pools[name] = self._chance.choice(_POOLS[name])
        self._node.configure(self._node.configuration._replace(pools=pools))
        self._node.check_periodically()
        return Step("configure_pool", detail=f"{name} = {pools.get(name)}")

    def release(self):
        if not (pod := self._pod(lambda pod: pod.running)):
            return None
        name = self._chance.choice(list(pod.running))
        try:
            self._node.agent.engine.operations.release(f"default/{pod.name}/{name}", force=True)
        except Refusal:  # it holds no CPUs
            return None
        return Step("release", pod.name, detail=name)

    def restart_agent(self):
        self._node.agent.restart()
        return Step("restart_agent")

    def lose_checkpoint(self):
        self._node.lose_checkpoint()
        return Step("lose_checkpoint")

    def synchronize(self):
        self._node.runtime.synchronize()
        return Step("synchronize")

    def check_periodically(self):
        self._node.check_periodically()
        return Step("check_periodically")


WEIGHTS = {
    Steps.add_pod: 10,
    Steps.delete_pod: 3,
    Steps.crash: 3,
    Steps.retry: 10,
    Steps.resize: 12,
    Steps.fill_node: 1.5,
    Steps.use_memory: 3,
    Steps.crowd_node: 4,
    Steps.hotplug: 2,
    Steps.configure: 2,
    Steps.release: 2,
    Steps.restart_agent: 1,
    Steps.lose_checkpoint: 1.5,
    Steps.synchronize: 1,
    Steps.check_periodically: 1,
}
POOL_WEIGHTS = {Steps.configure_pool: 4, Steps.lose_checkpoint: 4, Steps.use_memory: 1, Steps.crowd_node: 1}
