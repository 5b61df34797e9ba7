"""Plain files in place of the kernel's, with the few of its rules that the agent has to work around."""

import contextlib
import errno
import os
import shutil
import tempfile
import types
from pathlib import Path

from agent import files
from agent.cgroups import paths
from agent.gen import nri_pb2 as nri
from agent.topology import cpulist
from tests.fakes.cluster import Cluster
from tests.fakes.machines import CPU, put
from tests.fakes.memory import Memory

QOS = [f"/kubepods.slice/kubepods-{qos}.slice" for qos in ("burstable", "besteffort")]
IRQS = {"0": "0-15", "24": "0-15", "25": "3", "26": "0,14-15", "27": "2"}
MANAGED = "0", "27"
CLOCK = {
    "scaling_available_governors": "performance powersave",
    "scaling_governor": "powersave",
    "cpuinfo_min_freq": 800_000,
    "scaling_min_freq": 800_000,
    "cpuinfo_max_freq": 3_500_000,
    "scaling_max_freq": 2_000_000,
}


class Killed(BaseException):
    """The agent dies before a write."""


class Kernel:
    """For a Host of 16 CPUs. `partitions` is false for cgroup v2 before Linux 6.7.

    `older_rules` are those of Linux 6.7 to 6.10 for partitions, as kernel/cgroup/cpuset.c has them.
    """

    def __init__(self, host, monkeypatch, version=2, partitions=True, older_rules=False):
        self.older_rules = older_rules
        self.root, self.version, self.partitions = host.root, version, partitions
        self.mount = host.root / "sys/fs/cgroup"
        self.writes, self.refuses, self.writes_left = [], {}, None
        self.memory = Memory(self)
        self._write = files.set_attribute
        monkeypatch.setattr(files, "set_attribute", self._set)
        if version == 2:
            put(self.mount, "cgroup.controllers", "cpuset cpu memory")
        for cgroup in "/", "/system.slice", *QOS:
            self.make(cgroup)
        put(self.root, "proc/irq/default_smp_affinity", "ffff")
        put(self.root, "proc/sys/kernel/sched_rt_runtime_us", 950_000)
        for irq, cpus in IRQS.items():
            put(self.root, f"proc/irq/{irq}/smp_affinity_list", cpus)
        self.refuses |= {f"irq/{irq}/": errno.EIO for irq in MANAGED}
        for cpu in range(16):
            put(self.root, f"{CPU}/cpu{cpu}/power/pm_qos_resume_latency_us", 0)
            for name, value in (CLOCK | {"affected_cpus": cpu}).items():
                put(self.root, f"{CPU}/cpufreq/policy{cpu}/{name}", value)
            if not (link := self.root / f"{CPU}/cpu{cpu}/cpufreq").is_symlink():
                link.symlink_to(f"../cpufreq/policy{cpu}")

    put = staticmethod(put)

    def folder(self, cgroup, controller="cpuset"):
        return self.mount / (controller if self.version == 1 else "") / cgroup.lstrip("/")

    def make(self, cgroup):
        if self.version == 1:
            content = {
                "cpuset.cpus": "0-15",
                "cpuset.mems": "0-1",
                "cpuset.sched_load_balance": 1,
                "tasks": "",
            }
            content |= {"cpuset.memory_migrate": 0}
        else:
            content = {"cpuset.cpus": "", "cpuset.mems": "", "cpu.max": "100000 100000", "memory.high": "max"}
            content |= {"cpuset.cpus.partition": "member"}
            content |= (
                {"cpuset.cpus.exclusive": "", "cpuset.cpus.exclusive.effective": ""}
                if self.partitions
                else {}
            )
        for step in paths.lineage(cgroup):
            for name, value in content.items():
                if not (self.folder(step) / name).exists():
                    self.put(self.folder(step), name, value)

    def remove(self, cgroup):
        """In one step, as the kernel does it. An agent in another process may be writing to it."""
        self.memory.release(cgroup)
        trash = tempfile.mkdtemp(dir=self.root.parent)
        os.rename(self.folder(cgroup), f"{trash}/cgroup")
        shutil.rmtree(trash, ignore_errors=True)

    def read(self, cgroup, name="cpuset.cpus"):
        return files.read(self.folder(cgroup, name.partition(".")[0]) / name)

    def runs_on(self, container):
        """What its cpuset has in common with those above it."""
        cpus = 0xFFFF
        for step in paths.lineage(cgroup_of(container)):
            cpus = cpus & cpulist.parse(self.read(step)) or cpus
        return set(cpulist.members(cpus))

    def snapshot(self):
        """All files but the pods' own."""
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path): path.read_text() for path in found if "-pod" not in str(path)}

    def _set(self, path, value):
        if self.writes_left is not None:
            if not self.writes_left:
                raise Killed
            self.writes_left -= 1
        folder, name = os.path.split(path)
        refusals = [code for part, code in self.refuses.items() if part in path]
        if name == "cpuset.cpus" and not value and any("-pod" in child for child in os.listdir(folder)):
            refusals.append(errno.ENOSPC)
        if name == "scaling_min_freq" and int(value) > int(files.read(f"{folder}/scaling_max_freq")):
            refusals.append(errno.EINVAL)
        if name == "scaling_max_freq" and int(value) < int(files.read(f"{folder}/scaling_min_freq")):
            refusals.append(errno.EINVAL)
        if self.older_rules:
            refusals += self._older_refusals(folder, name, value)
        if refusals:
            raise OSError(refusals[0], os.strerror(refusals[0]), path)
        if self.version == 1 and os.path.isdir(folder) and not os.listdir(folder):
            self.make(folder.removeprefix(str(self.folder("/"))))
        self.writes.append((path.removeprefix(f"{self.root}/"), value))
        self._write(path, value)
        if name == "cpuset.cpus.exclusive" and folder.endswith(".scope"):
            self.put(folder, "cpuset.cpus.effective", value)
        if name == "cpuset.cpus.exclusive" and not self.older_rules:
            self.put(folder, f"{name}.effective", value)
        if self.older_rules and name.startswith("cpuset.cpus"):
            self._invalidate_partitions()

    def _older_refusals(self, folder, name, value):
        has_processes = any(child.endswith(".scope") for child in os.listdir(folder))
        if name == "cpuset.cpus" and not value and has_processes:
            yield errno.ENOSPC
        for sibling in Path(folder).parent.iterdir() if name == "cpuset.cpus.exclusive" else ():
            listed = files.read(sibling / name) or files.read(sibling / "cpuset.cpus") or ""
            if str(sibling) != folder and cpulist.parse(listed) & cpulist.parse(value):
                yield errno.EINVAL

    def _invalidate_partitions(self):
        """A cgroup passes down only the exclusive CPUs that are in its cpuset.cpus too."""
        for file in self.mount.rglob("cpuset.cpus.partition"):
            cgroup = str(file.parent).removeprefix(str(self.mount))
            cpus = 0xFFFF
            for step in paths.lineage(cgroup):
                cpus &= cpulist.parse(self.read(step)) & cpulist.parse(
                    self.read(step, "cpuset.cpus.exclusive")
                )
            if not cpus and (state := files.read(file)) in ("root", "isolated"):
                file.write_text(f"{state} invalid (Parent is not a partition root)")


class SharedKernel(Kernel):
    """For several processes, each with its own instance: none of them ever sees half of a write."""

    def __init__(self, root):
        super().__init__(types.SimpleNamespace(root=root), types.SimpleNamespace(setattr=lambda *_: None))
        self._write = self._overwrite

    def serve_this_process(self):
        files.set_attribute = self._set

    def put(self, folder, name, value):
        os.makedirs(folder, exist_ok=True)
        self._replace(f"{folder}/{name}", value)

    def _overwrite(self, path, value):
        os.stat(path)
        self._replace(path, value)

    def _replace(self, path, value):
        draft = self.root.with_name(f"draft-{os.getpid()}")
        draft.write_text(f"{value}\n")
        os.rename(draft, path)


def cgroup_of(container):
    return paths.expand(container.linux.cgroups_path)


class CgroupCluster(Cluster):
    """Makes, updates and removes its pods' and containers' cgroups as a real runtime does."""

    def __init__(self, runtime, kernel):
        super().__init__(runtime)
        self.kernel = kernel
        self.has_processes = False  # if set, a container has a process and its quota before its start event

    def run_pod(self, name, qos="guaranteed", *more, **options):
        self.kernel.make(paths.expand(self.parent_of(name, qos)))
        return super().run_pod(name, qos, *more, **options)

    def start(self, container):
        self.kernel.make(cgroup_of(container))
        self._write_cpuset(container)
        if self.has_processes:
            self._add_process(container)
        return super().start(container)

    def stop(self, container):
        with contextlib.suppress(FileNotFoundError):  # it has not started
            self.kernel.remove(cgroup_of(container))
        super().stop(container)

    def delete(self, container):
        cgroup = paths.expand(self.pods[container.pod_id].linux.cgroup_parent)
        super().delete(container)
        self.kernel.remove(cgroup)

    def _apply(self, updates):
        super()._apply(updates)
        for container in filter(None, map(self.containers.get, self.updated)):
            if container.state == nri.Container.RUNNING:
                self._write_cpuset(container)

    def _add_process(self, container):
        kernel, folder = self.kernel, self.kernel.folder(cgroup_of(container))
        kernel.put(folder, "tasks" if kernel.version == 1 else "cgroup.threads", 4_000_000)
        if kernel.version == 2:
            kernel.put(folder, "cpu.max", f"{container.linux.resources.cpu.quota.value or 'max'} 100000")

    def _write_cpuset(self, container):
        cpu, folder = container.linux.resources.cpu, self.kernel.folder(cgroup_of(container))
        self.kernel.put(folder, "cpuset.cpus", cpu.cpus)
        self.kernel.put(folder, "cpuset.mems", cpu.mems)
