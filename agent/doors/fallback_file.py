"""Keeps the fallback file, from which the relay answers when the agent cannot."""

import contextlib
import json
import logging
import os

from agent import files
from agent.doors.nri import translate
from agent.engine.core import Engine
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.placement.pools import Pools
from agent.policy import annotations, peer_keys, tuning
from agent.policy.config import Config
from agent.topology import cpulist

log = logging.getLogger(__name__)


class FallbackWriter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._config: Config | None = None
        self._rules: dict[str, object] = {}
        self._pools: Pools | None = None
        self._stamp: object = None

    def refresh(self) -> None:
        environment, grants = self._engine.environment, self._engine.ledger.grants
        pools, paths = environment.pools, environment.source.paths
        synchronized = self._engine.ledger.node_state.synchronized
        stamp = self._engine.store.revision, synchronized
        if stamp == self._stamp and pools is self._pools:
            return
        self._stamp, self._pools = stamp, pools
        if self._engine.store.observing:  # without the file, the doors let everything pass
            for folder in paths.state_dir, paths.run_dir:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, protocol.FALLBACK))
            return
        if environment.config is not self._config:
            self._config, self._rules = environment.config, _rules(environment.config)
            # This copy is for the next boot, when nothing is pinned.
            after_reboot = {"shared": cpulist.render(pools.shared(0)), "pinned": []}
            _write(paths.state_dir, self._rules | after_reboot)
        if not synchronized:  # the checkpoint may have been lost, and then the file knows better
            return
        tree, runtime = self._engine.tuner.tree, self._engine.ledger.node_state.runtime
        now = {
            "shared": cpulist.render(pools.shared(grants.held)),
            "pinned": list(grants.pinned),
            "tuned": {
                grant.id: tree.process_lists(grant.cgroup) if runtime.is_crio and tree.version else []
                for grant in grants.pinned.values()
                if grant.request.tuned != tuning.NONE
            },
        }
        _write(paths.run_dir, self._rules | now)


def _rules(config: Config) -> dict[str, object]:
    adjust = nri.Adjustment()
    translate.add_rlimits(adjust, config.rlimits.default)
    return {
        "pin": config.cpu.pin,
        "essential": config.agent.essential_namespaces,
        "keys": sorted(annotations.KEYS),
        "suffix": annotations.SUFFIX,
        "file_suffix": peer_keys.CGROUP_FILE,
        "matches": [
            {
                "namespaces": profile.match.namespaces,
                "labels": profile.match.labels,
                "annotations": profile.match.annotations,
                "handlers": profile.match.runtime_handlers,
                "open_to": profile.namespaces,
            }
            for profile in config.profiles.values()
            if profile.match
        ],
        "host_root": config.paths.host_root,
        "rlimits": config.rlimits.default,
        "adjust": adjust.SerializeToString().hex(),
    }


def _write(folder: str, content: dict[str, object]) -> None:
    path, text = os.path.join(folder, protocol.FALLBACK), json.dumps(content)
    try:
        if files.read(path) != text:
            files.replace(path, text)
    except OSError as error:
        log.error("cannot write %s: %s; without the agent, the relay will go by an older one", path, error)
