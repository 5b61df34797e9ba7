"""The relay's own replies: an NRI event becomes the fallback rule's facts, and its verdict an NRI reply."""

from agent.hooks import fallback_io, fallback_rule, protocol, resource_requests, sandboxes
from agent.hooks.fallback_rule import Facts, PodFacts, Rules
from agent.hooks.relay import trimming
from agent.hooks.relay.protobuf import Message, field, nested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# NRI's field numbers, each named after its message and its field. A tuple is a path through nested messages.
_EVENT_POD, _EVENT_CONTAINER, _EVENT_RESOURCES = 1, 2, 3
_POD_NAMESPACE, _POD_LABELS, _POD_ANNOTATIONS, _POD_RUNTIME_HANDLER, _POD_LINUX = 4, 5, 6, 7, 8
_POD_ID, _POD_UID, _POD_PID = 1, 3, 9
_LINUX_POD_CGROUP_PARENT = 3
_CONTAINER_ID, _CONTAINER_NAME = 1, 3
_CONTAINER_LINUX_RESOURCES = (11, 3)
_RESOURCES_CPU = 2
_CPU_SHARES, _CPU_QUOTA, _CPU_CPUS = 1, 2, 6
_NEGATIVE = 1 << 63  # the sign of a number on the wire
_OPTIONAL_VALUE = 1
_CREATE_REPLY_ADJUST = 1
_ADJUSTMENT_LINUX_RESOURCES = (6, 2)
_UPDATES_REPLY_UPDATES = 1
_UPDATE_CONTAINER_ID = 1
_UPDATE_LINUX_RESOURCES = (2, 1)

_UNCHANGED = protocol.OK, b""


class Fallback:
    """Reads the fallback file for each answer. Answers are rare, and so none is ever stale."""

    def __init__(self, directories: list[str], log: "Callable[[str], None]") -> None:
        self._directories, self._log = directories, log

    def match_keys(self) -> list[str]:
        """The keys of the labels and annotations that profiles match on."""
        rules = fallback_io.read_rules(self._directories, self._log)
        return rules.match_keys if rules else []

    def answer(self, kind: int, body: bytes | bytearray) -> tuple[int, bytes]:
        """The status and the body that the agent's reply would have."""
        if kind not in fallback_rule.EVENTS:
            return _UNCHANGED
        rules = fallback_io.read_rules(self._directories, self._log)
        if not rules:
            return _UNCHANGED
        try:
            facts = _facts(kind, Message(bytes(body)), rules)
        except protocol.ProtocolError as error:
            sentence = f"the runtime's request is unreadable ({error}); {fallback_io.REMEDY}"
            return protocol.REFUSED, sentence.encode()
        return _reply(rules, facts)


def _facts(kind: int, event: Message, rules: Rules) -> Facts:
    encoded_pod = b"".join(event.repeated(_EVENT_POD))
    if len(encoded_pod) > trimming.LARGE:
        encoded_pod = trimming.trimmed(encoded_pod, rules.match_keys)
    pod, container = Message(encoded_pod), event.child(_EVENT_CONTAINER)
    cpu = container.child(*_CONTAINER_LINUX_RESOURCES, _RESOURCES_CPU)
    new_cpu = event.child(_EVENT_RESOURCES, _RESOURCES_CPU)
    return Facts(
        kind,
        PodFacts(
            uid=pod.text(_POD_UID),
            namespace=pod.text(_POD_NAMESPACE),
            cgroup=pod.child(_POD_LINUX).text(_LINUX_POD_CGROUP_PARENT),
            annotations=pod.mapping(_POD_ANNOTATIONS),
            labels=pod.mapping(_POD_LABELS),
            runtime_handler=pod.text(_POD_RUNTIME_HANDLER),
            virtual=sandboxes.is_virtual(rules.host_root, pod.text(_POD_ID), pod.number(_POD_PID)),
        ),
        container_id=container.text(_CONTAINER_ID),
        name=container.text(_CONTAINER_NAME),
        shares=cpu.child(_CPU_SHARES).number(_OPTIONAL_VALUE),
        new_shares=new_cpu.child(_CPU_SHARES).number(_OPTIONAL_VALUE),
        sets_cpuset=bool(new_cpu.blob(_CPU_CPUS)),
        has_quota=0 < cpu.child(_CPU_QUOTA).number(_OPTIONAL_VALUE) < _NEGATIVE,
        resources=resource_requests.of_container(
            rules.request_files, pod.text(_POD_UID), container.text(_CONTAINER_NAME)
        ),
    )


def _reply(rules: Rules, facts: Facts) -> tuple[int, bytes]:
    verdict = fallback_rule.decide(rules, facts)
    if verdict.refusal:
        return protocol.REFUSED, fallback_io.refuse(facts.name, verdict).encode()
    if facts.event == protocol.CREATE:
        # A decoder merges messages that are joined.
        adjustment = rules.nri_adjustment + _cpuset(_ADJUSTMENT_LINUX_RESOURCES, verdict.cpus)
        return protocol.OK, field(_CREATE_REPLY_ADJUST, adjustment)
    if verdict.cpus:
        update = field(_UPDATE_CONTAINER_ID, facts.container_id)
        update += _cpuset(_UPDATE_LINUX_RESOURCES, verdict.cpus)
        return protocol.OK, field(_UPDATES_REPLY_UPDATES, update)
    return _UNCHANGED


def _cpuset(path_to_resources: tuple[int, ...], cpus: str) -> bytes:
    return nested((*path_to_resources, _RESOURCES_CPU, _CPU_CPUS), cpus) if cpus else b""
