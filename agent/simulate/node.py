"""An engine that reads a real or made-up machine, and can write only in a temporary folder."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator

from agent import config_files
from agent.cgroups.tree import Tree
from agent.engine.core import Engine
from agent.environment import Environment, Mode
from agent.errors import SetupError
from agent.host import kernel, kubelet_watch
from agent.host.kubelet import Kubelet
from agent.policy import config
from agent.policy.config import Config, Paths
from agent.policy.devices import Device
from agent.topology import shapes, sysfs
from agent.topology.machine import Machine
from agent.workload import Runtime

RUNTIME = Runtime("containerd", "2.3.0")


class _Simulated(Environment):
    """Questions about devices are answered from `root`. It has no cgroups, and its files go to `scratch`."""

    has_host = False

    def __init__(self, loaded: Config, machine: Machine, root: str, scratch: str) -> None:
        self._given = machine
        self._assumed: dict[str, Device] = {}
        paths = Paths(host_root=root, state_dir=scratch, run_dir=scratch)
        super().__init__(config_files.Fixed(loaded._replace(paths=paths)), Mode.SIMULATE)
        self.tree = Tree(scratch)

    def refresh(self, *, memory: bool = False) -> None:
        pass

    def device(self, path: str) -> Device | None:
        if os.path.isdir(os.path.join(self.root, "dev")):
            return super().device(path)
        if path not in self._assumed:
            self._assumed[path] = Device(path, "c", 0, len(self._assumed))
            logging.getLogger(__name__).warning("the machine has no dev/, so %s is taken to exist", path)
        return self._assumed[path]

    def _machine(self) -> Machine:
        return self._given


class _Collector(logging.Handler):
    def __init__(self, lines: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._lines = lines

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(record.getMessage())


@contextlib.contextmanager
def engine(
    warnings: list[str], *, shape: str | None, folder: str | None, file: str | None
) -> Iterator[Engine]:
    """On this machine, unless there is a shape or a sysfs folder. `file` is the configuration."""
    with contextlib.ExitStack() as stack:
        logger, collector = logging.getLogger("agent"), _Collector(warnings)
        logger.addHandler(collector)
        stack.callback(logger.removeHandler, collector)
        try:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bayplan-"))
        except OSError as error:
            raise SetupError(
                f"cannot make a temporary folder: {error}; set TMPDIR to a writable one"
            ) from None

        # This node's configuration says nothing about another machine.
        elsewhere = shape is not None or folder is not None
        texts = {} if elsewhere and file is None else config_files.read(file or config_files.DEFAULT)
        if shape is not None:
            root, machine = os.path.join(scratch, "shape"), shapes.machine(shape)
            present = machine.online
        else:
            root = config.parse(texts).paths.host_root if folder is None else _root(folder)
            machine, present = sysfs.read(root), sysfs.present(root)
        warnings += machine.warnings
        loaded = _with_reserved(config.parse(texts), root, warnings)
        limits = config.Limits(present, kernel.nr_open(root), machine.isolated, loaded.cpu.reserved or 0)
        config.parse(texts, limits)  # raises SetupError, as `bayplan config check` would on that machine

        made = Engine(_Simulated(loaded, machine, root, scratch))
        stack.callback(made.close)
        made.set_runtime(RUNTIME)
        made.synchronize([], [])
        yield made


def _root(folder: str) -> str:
    """Either sys/ itself or the folder above it will do."""
    folder = os.path.abspath(folder)
    for root in folder, folder.removesuffix("/sys") or "/":
        if os.path.exists(os.path.join(root, sysfs.CPU, "online")):
            return root
    raise SetupError(
        f"{folder} has no {sysfs.CPU}/online; give --sysfs a folder with a copy of a node's sys/"
    )


def _with_reserved(loaded: Config, root: str, warnings: list[str]) -> Config:
    def find_kubelet() -> Kubelet:
        found = kubelet_watch.find(paths)
        # The agent, being root, may see reserved CPUs that this user cannot.
        warnings.extend(
            f"{why}, so reserved CPUs may be missed; set cpu.reserved" for why in found.unreadable
        )
        return found

    paths = loaded.paths
    if root != paths.host_root:  # what this node's agent remembers is not about that machine
        paths = paths._replace(host_root=root, state_dir=os.path.join(root, paths.state_dir.lstrip("/")))
    return config_files.complete(loaded, loaded.paths, find_kubelet)
