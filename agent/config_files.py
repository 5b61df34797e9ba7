"""Reads the configuration from disk, follows changes to it, and keeps the last good one."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from agent import files
from agent.errors import SetupError
from agent.host import kernel, kubelet_watch
from agent.host.kubelet import Kubelet
from agent.policy import config
from agent.policy.config import Config, Cpu, Paths
from agent.topology import sysfs

DEFAULT = "/etc/bayplan/config.toml"
_LAST_GOOD = "last-good-config.json"

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=1)
def drop_ins(main: str) -> str:
    return os.path.join(os.path.dirname(main), "conf.d")


def _names(main: str) -> list[str]:
    folder = drop_ins(main)
    extra = [name for name in files.names(folder) if name.lower().endswith(".toml") and name[0] != "."]
    return [main, *(os.path.join(folder, name) for name in extra)]


def read(main: str, candidate: str = "") -> dict[str, str]:
    """A candidate stands in for the main file, unless it is one of the files already."""
    names = _names(main)
    if candidate and os.path.realpath(candidate) not in map(os.path.realpath, names):
        names[0] = candidate
    texts = {}
    for name in names:
        try:
            with open(name, encoding="utf-8-sig") as file:
                texts[name] = file.read()
        except UnicodeDecodeError:
            raise SetupError(f"{name} is not UTF-8 text; save it with that encoding") from None
        except OSError as error:
            if name != DEFAULT or not isinstance(error, FileNotFoundError):
                raise SetupError(f"{name}: {error.strerror}; put a readable TOML file there") from None
    return texts


def check(texts: dict[str, str]) -> Config:
    root = config.parse(texts).paths.host_root
    return config.parse(texts, config.Limits(sysfs.present(root), kernel.nr_open(root)))


def check_on_node(texts: dict[str, str]) -> Config:
    """Also against what can change without an edit. The agent lists that as a problem, and goes on."""
    loaded = check(texts)
    if not loaded.cpu_pools:
        return loaded
    root, reserved = loaded.paths.host_root, complete(loaded, loaded.paths).cpu.reserved or 0
    limits = config.Limits(sysfs.present(root), kernel.nr_open(root), sysfs.read(root).isolated, reserved)
    return config.parse(texts, limits)


def load(main: str) -> Config:
    """The configuration as it is on disk now. Raises SetupError if it is wrong."""
    return check(read(main))


def complete(loaded: Config, paths: Paths, find_kubelet: Callable[[], Kubelet] | None = None) -> Config:
    """With the paths in use, and the kubelet's reservation if it reserves no CPUs itself."""
    cpu = loaded.cpu
    if not cpu.reserved:
        cpu = _with_kubelets_reservation(cpu, find_kubelet() if find_kubelet else kubelet_watch.find(paths))
    return loaded._replace(paths=paths, cpu=cpu)


def _with_kubelets_reservation(cpu: Cpu, found: Kubelet) -> Cpu:
    reserved = found.reserved if cpu.reserved is None else cpu.reserved
    return cpu._replace(reserved=reserved, host_millicpus=0 if found.reserved else found.reserved_millicpus)


def last_good(main: str) -> dict[str, str] | None:
    """The texts that the agent last put in force."""
    paths = find_paths(main)
    text = files.read(os.path.join(files.installed(paths.run_dir, paths.state_dir)[1], _LAST_GOOD))
    try:
        saved = json.loads(text or "")
        config.parse(saved["texts"])
        return dict(saved["texts"]) if saved["main"] == main else None
    except (ValueError, LookupError, TypeError, AttributeError, SetupError):
        return None


class InForce(NamedTuple):
    texts: dict[str, str]  # of the files on disk, or if those are wrong of the last good ones
    config: Config  # parsed from those
    error: str  # in the files on disk
    last_good: dict[str, str] | None  # the texts that the agent last put in force


def in_force(main: str, candidate: dict[str, str] | None = None) -> InForce:
    """As a new `Source` would have it, for a command.

    The texts of a candidate stand in for all the files.
    """
    saved = last_good(main)
    try:
        texts = candidate or read(main)
        return InForce(texts, check(texts), "", saved)
    except SetupError as error:
        texts = saved or {}
        return InForce(texts, config.parse(texts), str(error), saved)


def find_paths(main: str) -> Paths:
    """Where things are, as far as even a wrong configuration says."""
    with contextlib.suppress(SetupError):
        return config.parse(read(main)).paths
    found: dict[str, str] = {}
    for name in _names(main):
        table = ""
        # Line by line, so that a syntax error elsewhere does not hide the last good configuration.
        for line in (files.read(name) or "").lstrip("\ufeff").splitlines():
            if line.lstrip().startswith("["):
                table = line
            with contextlib.suppress(SetupError):
                paths = config.parse({name: f"{table}\n{line}"}).paths
                found |= {k: v for k, v in paths._asdict().items() if v != Paths._field_defaults[k]}
    return Paths(**found)


class Source:
    """The configuration in force: the files if they are right, else the last ones that were."""

    _frozen = False

    def __init__(self, main: str) -> None:
        """Raises SetupError if the files are wrong and none were ever right."""
        self._main = main
        self._stamp = self._stat()
        self._texts: dict[str, str] = {}
        self.problem = ""
        try:
            self._texts = read(main)
            self._config = check(self._texts)
        except SetupError as error:
            if (saved := last_good(main)) is None:
                raise
            self._texts, self._config = saved, config.parse(saved)
            self._set_problem(error)
        # Sockets and state are open by now, so a change of paths waits for a restart.
        run_dir, state_dir = files.installed(self._config.paths.run_dir, self._config.paths.state_dir)
        self.paths = self._config.paths._replace(run_dir=run_dir, state_dir=state_dir)
        self.kubelet = kubelet_watch.Watch(self.paths)
        self._written = self._config
        self._config = complete(self._written, self.paths, self.kubelet.current)

    @property
    def main(self) -> str:
        return self._main

    @property
    def texts(self) -> Mapping[str, str]:
        """Of the files in force, by name."""
        return self._texts

    def current(self) -> Config:
        if self._frozen:
            return self._config
        if (stamp := self._stat()) != self._stamp:
            self._stamp = stamp
            try:
                texts = read(self._main)
                self._written = check(texts)
                self._config = complete(self._written, self.paths, self.kubelet.current)
                self._texts, self.problem = texts, ""
                self.remember()
            except SetupError as error:
                self._set_problem(error)
        elif not self._written.cpu.reserved:
            cpu = _with_kubelets_reservation(self._written.cpu, self.kubelet.current())
            if cpu != self._config.cpu:
                self._config = self._config._replace(cpu=cpu)
        return self._config

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Within the block, the files are not looked at again."""
        self._frozen = True
        try:
            yield
        finally:
            self._frozen = False

    def remember(self) -> None:
        if self.problem:
            return
        path = os.path.join(self.paths.state_dir, _LAST_GOOD)
        text = json.dumps({"main": self._main, "texts": self._texts})
        try:
            if files.read(path) != text:
                files.replace(path, text, durable=True)
        except OSError as error:
            log.warning("cannot keep a copy of the configuration: %s", error)

    def _set_problem(self, error: SetupError) -> None:
        self.problem = f"{error} (the last good configuration stays in force)"
        log.error("%s", self.problem)

    def _stat(self) -> list[object]:
        stamps: list[object] = []
        for name in _names(self._main):
            try:
                status = os.stat(name)
            except OSError:
                continue
            stamps.append((name, status.st_ino, status.st_size, status.st_ctime_ns))
        return stamps


class Fixed(Source):
    """For a simulation or a dry run: one configuration, whatever the files say."""

    def __init__(self, fixed: Config) -> None:
        self._config = fixed
        self.paths = fixed.paths
        self.kubelet = kubelet_watch.Watch(self.paths, writes=False)
        self.problem = ""

    def current(self) -> Config:
        return self._config
