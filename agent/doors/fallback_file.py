"""Keeps the fallback file, from which the relay answers when the agent cannot."""

import contextlib
import json
import logging
import os
from collections.abc import Mapping, Sequence

from agent import adjustment, files
from agent.engine.core import Engine
from agent.hooks import protocol
from agent.placement import named_pools, pod_level
from agent.placement.groups import Plan
from agent.policy import annotations, peer_keys, settings, tuning
from agent.policy.config import Config, Profile
from agent.problem import Problem, Reason
from agent.topology import cpulist

log = logging.getLogger(__name__)


class FallbackWriter:
    def __init__(self, engine: Engine) -> None:
        self._view, self._maintenance = engine.view, engine.maintenance
        self._written: dict[str, str] = {}  # by path
        self._unwritten: dict[str, str] = {}  # by path, the texts whose write has failed
        self._config: Config | None = None
        self._rules = ""  # the JSON object's members that change only with the configuration
        self._plan: Plan | None = None
        self._synchronized = False

    def refresh(self) -> None:
        """A write that has failed is tried again each time."""
        self._follow_plan()
        for path, text in list(self._unwritten.items()):
            self._replace(path, text)

    def _follow_plan(self) -> None:
        view = self._view
        plan, paths, state = view.plan, view.paths, view.ledger.node_state
        if plan is self._plan and state.synchronized == self._synchronized:
            return
        self._plan, self._synchronized = plan, state.synchronized
        if view.observing:  # without the file, the doors let everything pass
            for folder in paths.state_dir, paths.run_dir:
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, protocol.FALLBACK))
            return
        if view.config is not self._config:
            rules = _rules(view.config, view.request_files())
            self._config, self._rules = view.config, json.dumps(rules)[1:-1]
            # This copy is for the next boot, when nothing is pinned.
            after_reboot = {"shared": cpulist.render(view.pools.shared(view.pools.fixed)), "pinned": []}
            self._write(paths.state_dir, after_reboot)
        if not state.synchronized:  # the checkpoint may have been lost, and then the file knows better
            return
        grants, must_kill = view.ledger.grants, state.runtime.is_crio and view.tree.version
        pinned = grants.on_exclusive_cpus()
        now = {
            "shared": cpulist.render(plan.cpusets[settings.SHARED]),
            "pinned": [grant.id for grant in pinned],
            "pinned_pods": [uid for uid in grants.pod_level if pod_level.holder(grants.in_pod(uid))],
            "tuned": {
                grant.id: view.tree.process_lists(grant.cgroup) if must_kill else []
                for grant in pinned
                if grant.request.tuned != tuning.NONE
            },
        }
        if rows := view.ledger.named_pools.rows:  # for an agent that has lost its checkpoint
            now["pools"] = {name: [str(cpu) for cpu in row.cpu_order] for name, row in rows.items()}
            now["claims"] = {
                key: [claim.sandbox, claim.pod_cgroup, *map(str, claim.cpu_order)]
                for key, claim in named_pools.awaited_claims(view.ledger).items()
            }
        self._write(paths.run_dir, now)

    def _write(self, folder: str, state: Mapping[str, object]) -> None:
        self._replace(f"{folder}/{protocol.FALLBACK}", f"{{{self._rules}, {json.dumps(state)[1:]}")

    def _replace(self, path: str, text: str) -> None:
        problem = None
        try:
            # One that this agent has written with another text need not be read.
            if self._written.get(path, text) != text or files.read(path) != text:
                files.replace(path, text)
            self._written[path] = text
            self._unwritten.pop(path, None)
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}, so the fallback would go by an older file"
            problem = Problem(Reason.FALLBACK_FILE_STALE, message, "make room there, or repair the disk")
            if path not in self._unwritten:
                log.error("%s", problem.sentence)
            self._unwritten[path] = text
        self._maintenance.set_door_problem(path, problem)


def _can_wait(profile: Profile) -> bool:
    """Whether a container that starts without the agent can still be given all of it."""
    return bool(profile.settings) and all(settings.TABLE[name].can_wait for name in profile.settings)


def _adjust(config: Config) -> bytes:
    if not config.rlimits.default:  # then the periodic check has no need of protobuf
        return b""
    from agent.gen import nri_pb2 as nri

    adjust = nri.Adjustment()
    adjustment.to_nri(adjustment.Adjustment(rlimits=config.rlimits.default), adjust)
    return adjust.SerializeToString()


def _rules(config: Config, request_files: Sequence[str] = ()) -> dict[str, object]:
    strict = [name.lower() for name, profile in config.profiles.items() if profile.settings.get("strict")]
    waiting_keys = annotations.CAN_WAIT | (set() if config.cpu_pools else {peer_keys.BALLOON_KEY})
    return {
        **({"strict": strict} if strict else {}),
        **({"request_files": request_files} if request_files else {}),
        "waiting_keys": sorted(waiting_keys),
        "waiting_profiles": [name.lower() for name, it in config.profiles.items() if _can_wait(it)],
        "pin": config.cpu.pin,
        "essential": config.agent.essential_namespaces,
        "keys": sorted(annotations.KEYS),
        "suffix": settings.SUFFIX,
        "file_suffix": peer_keys.CGROUP_FILE,
        "matches": [
            {
                "namespaces": profile.match.namespaces,
                "labels": profile.match.labels,
                "annotations": profile.match.annotations,
                "handlers": profile.match.runtime_handlers,
                "open_to": profile.namespaces,
                **({"strict": True} if profile.settings.get("strict") else {}),
                **({"can_wait": True} if _can_wait(profile) else {}),
            }
            for profile in config.profiles.values()
            if profile.match
        ],
        "virtual_handlers": config.tuning.virtual_handlers,
        "host_root": config.paths.host_root,
        "rlimits": config.rlimits.default,
        "adjust": _adjust(config).hex(),
    }
