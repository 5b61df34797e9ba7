"""For short sequences that the random ones seldom reach. The oracle checks each step here too."""

import contextlib

from tests.harm.kernel_files import ALL_CPUS
from tests.harm.manifests import GIB, INIT, SIDECAR, ContainerSpec, Manifest, Resources
from tests.harm.node import RUNTIMES, Kind
from tests.harm.observation import WITNESS, Step

BARE = Resources()
V1, CRIO = Kind(cgroup_version=1), Kind(RUNTIMES[1])


def guaranteed(millicpus, memory=GIB):
    return Resources(millicpus, millicpus, memory)


def total(millicpus):
    return guaranteed(millicpus, 4 * GIB)


def pod(name="pod", pod_level=None, more=None, **containers):
    """A container that is called "init" or "sidecar" is one."""
    specs = [ContainerSpec(key, resources) for key, resources in containers.items()]
    specs = [each._replace(role=each.name) if each.name in (INIT, SIDECAR) else each for each in specs]
    return Manifest(name, tuple(specs), pod_level, **more or {})


def with_pages(manifest, pages):
    """For its last container."""
    *others, last = manifest.containers
    return manifest._replace(containers=(*others, last._replace(pages=pages)))


class Example:
    def __init__(self, run):
        self._run, self.node, self._kubelet = run, run.node, run.node.kubelet

    def add(self, manifest, accident=""):
        with self._step("add_pod", manifest.name, accident):
            self._kubelet.sync(self._kubelet.add(manifest))

    def resize(self, manifest, accident=""):
        with self._step("resize", manifest.name, accident):
            self._kubelet.resize(self._kubelet.pods[manifest.name], manifest)

    def crash(self, name, accident=""):
        with self._step("crash", "pod", accident):
            self._kubelet.end(self._kubelet.pods["pod"], name)

    def retry(self, accident=""):
        with self._step("retry", "pod", accident):
            self._kubelet.sync(self._kubelet.pods["pod"])

    def release(self, name):
        with self._step("release", "pod"):
            self.node.agent.engine.operations.release(f"default/pod/{name}", force=True)

    def take_offline(self, *cpus):
        with self._step("hotplug"):
            self.node.set_online(ALL_CPUS - set(cpus))

    def configure(self, **changes):
        with self._step("configure"):
            self.node.configure(self.node.configuration._replace(**changes))
            self.node.check_periodically()

    def set_pools(self, **pools):
        with self._step("configure_pool"):
            self.node.configure(self.node.configuration._replace(pools=pools))
            self.node.check_periodically()

    def fill_memory(self, node):
        """By a container that has no limit."""
        kernel, witness = self.node.kernel, self._kubelet.pods[WITNESS].running["app"]
        with self._step("crowd_node"):
            kernel.memory.fill(witness.cgroup, node, kernel.files.free_memory(node) - GIB // 8)

    def lose_checkpoint(self):
        with self._step("lose_checkpoint"):
            self.node.lose_checkpoint()

    @contextlib.contextmanager
    def _step(self, kind, name="", accident=""):
        with self.node.accident(accident):
            yield
        self._run.check(Step(kind, name, accident))

    def __getitem__(self, name):
        return next(each for each in self._run.seen.workloads if (each.pod.name, each.name) == ("pod", name))

    @property
    def pinned(self):
        """How many CPUs of their own the running containers of "pod" run on."""
        return {each.name: len(each.own_cpus) for each in self._run.seen.workloads if each.pod.name == "pod"}

    @property
    def pools(self):
        return self._run.seen.pools

    @property
    def shared(self):
        return self._run.seen.shared

    @property
    def reasons(self):
        return sorted(entry.reason for entry in self._run.seen.entries)
