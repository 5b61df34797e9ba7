"""The clients' answers when the agent gives none. The rule is the relay's, so they ask as NRI would."""

import contextlib
import glob
from typing import Any

from agent import files
from agent.cgroups.tree import CPUS, Tree
from agent.errors import Refusal
from agent.hooks import bypass, protocol
from agent.hooks.fallback_rule import Fallback
from agent.hooks.oci import bundles, client, spec_edits, spec_json, translate
from agent.hooks.oci.spec_json import Table
from agent.hooks.relay.protobuf import Message, field, nested
from agent.topology import cpulist
from agent.workload import Container


class Offline:
    def __init__(self, run_dir: str, state_dir: str, identifier: str, why: str) -> None:
        self._run_dir, self._id, self._why = run_dir, identifier, why
        # Bypass may have been turned on during the wait for the agent.
        fallback = Fallback([] if bypass.is_on(run_dir, state_dir) else [run_dir, state_dir], lambda _: None)
        self._rules = fallback.rules(blind=True)

    def create(self, bundle: str, content: bytes) -> dict[str, Any]:
        spec = spec_json.load(content, f"{bundle}/config.json")
        found = self._container(spec)
        if not found or (found.cpus and not found.pod.standalone):  # a sandbox, or NRI has placed it
            return {}
        answer: dict[str, Any] = {"follow": True, "missed": self._why}
        if not self._rules:
            return answer
        cpus, limits = self._admit(found)
        with spec_json.well_formed("its config.json"):
            spec_edits.mark(self._id, spec)
            spec_edits.set_cpus(spec_json.reach(spec, "linux", "resources"), cpus)
            spec_edits.set_rlimits(spec, limits)
        return answer | {"spec": spec_json.dump(spec), "rlimits": limits}

    def created(self, bundle: str, content: bytes) -> None:
        if found := self._container(spec_json.load(content, f"{bundle}/config.json")):
            self._answer(protocol.START, found)
            client.note_missed(self._run_dir, f"{self._id} {bundle}")

    def update(self, content: bytes) -> dict[str, Any]:
        resources = spec_json.load(content, "the update's resources")
        if not self._rules:
            return {}
        found = translate.container(self._id, {})
        for bundle in bundles.known_to_runtimes(self._rules.host_root, glob.escape(self._id)).values():
            with contextlib.suppress(Refusal):
                found = translate.container(self._id, spec_json.read(f"{bundle}/config.json"))
        wanted = translate.wanted(resources, found)
        if wanted.named_cpus not in (0, found.named_cpus):
            raise self._refusal("new --cpuset-cpus have to be put on record")
        cpus = cpulist.parse(self._answer(protocol.UPDATE, found, wanted).child(1, 2, 1, 2).text(6))
        spec_edits.set_cpus(resources, self._unless_named(wanted, cpus))
        return {"resources": spec_json.dump(resources)}

    def hook(self, content: bytes) -> dict[str, Any]:
        state = translate.state(content)
        self._id, spec = state.id, spec_json.read(f"{state.bundle}/config.json")
        found = self._container(spec)
        # The wrapper or NRI has been here first.
        if not found or (found.cpus and not found.named_cpus):
            return {}
        limits: dict[str, tuple[int, int]] = {}
        if self._rules:
            (cpus, limits), tree = self._admit(found), Tree(self._rules.host_root)
            for layer in tree.layers(found.cgroup) if cpus else ():
                with contextlib.suppress(OSError):  # as with no fallback file
                    files.set_attribute(tree.file(layer, CPUS), cpulist.render(cpus))
        client.note_missed(self._run_dir, f"{state.id} {state.bundle}")
        return {"pid": state.pid, "rlimits": limits}

    def _container(self, spec: Table) -> Container | None:
        found = translate.container(self._id, spec)
        return None if translate.is_sandbox(spec, found) else found

    def _admit(self, found: Container) -> tuple[int, dict[str, tuple[int, int]]]:
        reply = self._answer(protocol.CREATE, found)
        assert self._rules
        cpus = cpulist.parse(reply.child(1, 6, 2, 2).text(6))
        return self._unless_named(found, cpus), self._rules.rlimits

    def _unless_named(self, found: Container, shared: int) -> int:
        if shared and found.named_cpus & ~shared:
            raise self._refusal("its --cpuset-cpus reach beyond the shared pool")
        return 0 if found.named_cpus else shared

    def _refusal(self, what: str) -> Refusal:
        remedy = "`journalctl -u 'bayplan*'` shows what is wrong"
        return Refusal(f"{what}, but the node's agent is not answering ({self._why}); {remedy}")

    def _answer(self, kind: int, found: Container, wanted: Container | None = None) -> Message:
        if not self._rules:
            return Message(b"")
        pod = found.pod
        notes = (field(6, field(1, key) + field(2, text)) for key, text in pod.annotations.items())
        event = field(1, field(4, pod.namespace) + b"".join(notes) + nested((8, 3), pod.cgroup))
        event += field(2, field(1, found.id) + field(3, found.name) + nested((11, 3), _resources(found)))
        status, body = self._rules.answer(kind, event + field(3, _resources(wanted) if wanted else b""))
        if status != protocol.OK:
            raise Refusal(f"{body.decode()} ({self._why})")
        return Message(body)


def _resources(found: Container) -> bytes:
    return field(
        2, nested((1, 1), found.size.millicpus * 1024 // 1000) + field(6, cpulist.render(found.cpus))
    )
