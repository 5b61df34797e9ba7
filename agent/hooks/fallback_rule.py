"""The fallback rule: what happens to a container when the agent gives no answer. No I/O.

It only tells the containers that need no decision from those that do. When in doubt it refuses, since the
kubelet tries again, while a container that starts without its rlimits or devices never gets them.

The relay has no memory for `agent.policy`, so this repeats a little of it. A property test keeps the two in
agreement.
"""

from agent.hooks import protocol
from agent.hooks.globs import matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Any

EVENTS = (protocol.CREATE, protocol.UPDATE, protocol.START)  # all others pass
SHARES_PER_CPU = 1024
# Comparing a longer value with a pattern would take too much of the deadline, so it counts as a match.
_LONGEST_COMPARED = 1024
# How the keys begin that can give a container the setting plus-shared.
_PLUS_SHARED_KEYS = ("plus-shared.", "profile.", "cpu-shared.", "prefer-shared-cpus.")
_OFF = ("off", "false", "no", "disable", "disabled", "0")


class Rules:
    """The content of the fallback file. Raises ValueError if it is damaged."""

    def __init__(self, content: object) -> None:
        self.shared_cpus: str = _get(content, "shared", "")
        self.pins_unasked: bool = _get(content, "pin", "guaranteed") == "guaranteed"
        self.essential_namespaces = _strings(content, "essential")
        self.known_keys = [key.lower() for key in _strings(content, "keys")]
        self.cgroup_file_suffix: str = _get(content, "file_suffix", "")
        self.own_suffix: str = _get(content, "suffix", "")
        self.pinned_ids = _strings(content, "pinned")
        self.pinned_pods = _strings(content, "pinned_pods")  # the uids of those that have pod CPUs
        pools = _get(content, "pools", {})
        self.named_pools = {name: _strings(pools, name) for name in pools}  # their CPUs, oldest first
        claims = _get(content, "claims", {})
        # Those that keep a named pool from growing. By container key: sandbox, pod's cgroup, and each CPU.
        self.claims = {key: _strings(claims, key) for key in claims}
        tuned = _get(content, "tuned", {})
        # For each tuned container's id, its cgroup.procs files.
        self.tuned = {container_id: _strings(tuned, container_id) for container_id in tuned}
        # The node's default rlimits, encoded for the relay. `rlimits` has them for the OCI clients.
        self.nri_adjustment = bytes.fromhex(_get(content, "adjust", ""))
        self.profiles = [_ProfileMatch(match) for match in _get(content, "matches", [])]
        self.virtual_handlers = _strings(content, "virtual_handlers")
        self.match_keys = [
            key for profile in self.profiles for key in (*profile.labels, *profile.annotations)
        ]
        self.strict_profiles = _strings(content, "strict")  # their names, in lower case
        # The keys and the profiles whose settings the agent can still give to a container that runs.
        self.waiting_keys = _strings(content, "waiting_keys")
        self.waiting_profiles = _strings(content, "waiting_profiles")
        self.request_files = _strings(content, "request_files")  # see `resource_requests`
        self.host_root: str = _get(content, "host_root", "/")
        self.rlimits: dict[str, tuple[int, int]] = _get(content, "rlimits", {})


class PodFacts:
    """With `partial`, the pod may have labels, annotations and a runtime handler that the door cannot see."""

    def __init__(
        self,
        *,
        namespace: str,
        cgroup: str,
        annotations: "Mapping[str, str]",
        labels: "Mapping[str, str]",
        runtime_handler: str,
        uid: str = "",
        partial: bool = False,
        virtual: bool = False,
    ) -> None:
        self.uid = uid
        self.namespace = namespace
        self.cgroup = cgroup
        self.annotations = annotations
        self.labels = labels
        self.runtime_handler = runtime_handler
        self.partial = partial
        self.virtual = virtual  # the node shows that it runs under gVisor or Kata


class Facts:
    """What a door knows of one event. `new_shares` and `sets_cpuset` say what an update asks for."""

    def __init__(
        self,
        event: int,
        pod: PodFacts,
        *,
        container_id: str,
        name: str,
        shares: int,
        new_shares: int = 0,
        sets_cpuset: bool = False,
        has_quota: bool = True,
        resources: "Iterable[str]" = (),
    ) -> None:
        self.event = event
        self.pod = pod
        self.container_id = container_id
        self.name = name
        self.shares = shares
        self.new_shares = new_shares
        self.sets_cpuset = sets_cpuset
        self.has_quota = has_quota
        self.resources = sorted(resources)  # those of bayplan's extended resources that it requests


class Verdict:
    def __init__(self, *, refusal: str = "", cpus: str = "", halt: list[str] | None = None) -> None:
        self.refusal = refusal  # the reason, to follow the container's name; empty if it passes
        self.cpus = cpus  # the cpuset to give it; empty to leave that as it is
        self.halt = halt or []  # the cgroup.procs files whose processes must be killed


def decide(rules: Rules, facts: Facts) -> Verdict:
    if facts.event == protocol.CREATE:
        return _decide_creation(rules, facts)
    if facts.event == protocol.UPDATE:
        return _decide_update(rules, facts)
    if facts.event == protocol.START and facts.container_id in rules.tuned:
        return Verdict(refusal="needs its CPUs tuned", halt=rules.tuned[facts.container_id])
    return Verdict()


def _decide_creation(rules: Rules, facts: Facts) -> Verdict:
    if not matches(facts.pod.namespace, rules.essential_namespaces):
        if reason := _source_of_settings(rules, facts):
            return Verdict(refusal=reason)
        if facts.resources:
            return Verdict(refusal=f"requests the resource {facts.resources[0][:120]!r}")
        if rules.pins_unasked and _is_guaranteed(facts.pod) and _is_whole_cpus(facts.shares):
            return Verdict(refusal="needs exclusive CPUs")
        if facts.pod.uid in rules.pinned_pods:  # on the shared pool it could take its pod past the limit
            return Verdict(refusal="needs its pod's exclusive CPUs")
    elif facts.shares >= SHARES_PER_CPU and _is_strict(rules, facts):
        return Verdict(refusal="is strict about its settings")
    return Verdict(cpus=_shared_cpus(rules, facts))


def _decide_update(rules: Rules, facts: Facts) -> Verdict:
    if facts.container_id in rules.pinned_ids:
        return Verdict(refusal="has exclusive CPUs that an update may change")
    if _may_be_pinned_by_update(rules, facts):
        return Verdict(refusal="may need exclusive CPUs after this update")
    is_resize = facts.new_shares != facts.shares
    if is_resize and facts.new_shares >= SHARES_PER_CPU and _is_strict(rules, facts):
        return Verdict(refusal="is strict about its settings")
    return Verdict(cpus=_shared_cpus(rules, facts) if facts.sets_cpuset else "")


def _shared_cpus(rules: Rules, facts: Facts) -> str:
    """Where there are no quotas, Kata makes its machine as large as the cpusets."""
    is_virtual = facts.pod.virtual or matches(facts.pod.runtime_handler, rules.virtual_handlers)
    return "" if is_virtual and not facts.has_quota else rules.shared_cpus


def _may_be_pinned_by_update(rules: Rules, facts: Facts) -> bool:
    if not _is_guaranteed(facts.pod):
        return False
    shares = facts.new_shares or facts.shares
    if _is_whole_cpus(shares):
        return rules.pins_unasked or bool(_source_of_settings(rules, facts))
    # With the setting plus-shared, a fraction is pinned too, once it is above one CPU.
    grows_past_one_cpu = facts.shares < SHARES_PER_CPU < shares
    return grows_past_one_cpu and bool(_source_of_settings(rules, facts, _PLUS_SHARED_KEYS))


def _is_guaranteed(pod: PodFacts) -> bool:
    """Only the cgroup shows it: a Guaranteed pod is directly below kubepods, with either cgroup driver."""
    return "kubepods-pod" in pod.cgroup.replace("/", "-")


def _is_whole_cpus(shares: int) -> bool:
    return shares > 0 and shares % SHARES_PER_CPU == 0


def _source_of_settings(rules: Rules, facts: Facts, prefixes: tuple[str, ...] = ("",)) -> str:
    """Names the annotation or the profile that gives the container settings. Empty if none does."""
    name = facts.name.lower()
    has_waiting_profile = (
        _own_annotations(rules, facts, ("profile",)).get("profile") in rules.waiting_profiles
    )
    waiting = [*rules.waiting_keys, *(["profile" + rules.own_suffix] if has_waiting_profile else [])]
    for key in facts.pod.annotations:
        plain = key.strip().lower()
        base = plain.partition("/")[0]
        can_wait = base in waiting and plain in (base, f"{base}/pod", f"{base}/container.{name}")
        if plain.startswith(prefixes) and not can_wait and _key_applies(rules, plain, name):
            return f"has the annotation {key[:120]!r}"
    for profile in () if has_waiting_profile else rules.profiles:
        if not profile.may_apply_to(facts.pod):
            continue
        if not profile.can_wait:
            return "falls under a profile"
        if profile.surely_applies_to(facts.pod):  # the first that matches is used
            break
    return ""


def _is_strict(rules: Rules, facts: Facts) -> bool:
    own = _own_annotations(rules, facts, ("strict", "profile"))
    if own.get("strict", "off") not in _OFF:
        return True
    if "profile" in own:
        return own["profile"] in rules.strict_profiles
    for profile in rules.profiles:
        # The first that matches is used, but with partial facts a match is only a guess.
        if profile.may_apply_to(facts.pod) and (profile.strict or not facts.pod.partial):
            return profile.strict
    return False


def _own_annotations(rules: Rules, facts: Facts, names: tuple[str, ...]) -> dict[str, str]:
    """The values that some of bayplan's own keys have for this container, in lower case."""
    annotations, beginnings = facts.pod.annotations, tuple(name + rules.own_suffix for name in names)
    keys = {plain: key for key in annotations if (plain := key.strip().lower()).startswith(beginnings)}
    found = {}
    for scope in "", "/pod", f"/container.{facts.name.lower()}":  # the narrowest wins
        for name in names:
            if key := keys.get(name + rules.own_suffix + scope):
                found[name] = annotations[key].removeprefix("\ufeff").strip().lower()
    return found


def _key_applies(rules: Rules, key: str, name: str) -> bool:
    """Whether an annotation's key is a setting for the container of that name. Both are in lower case."""
    base, _, scope = key.partition("/")
    if rules.own_suffix and base.rstrip().endswith(rules.own_suffix):
        # The agent would refuse a misspelt key or scope, so these count too.
        return scope == f"container.{name}" or not scope.startswith("container.")
    if rules.cgroup_file_suffix and base.endswith(rules.cgroup_file_suffix):
        file_name = base.removesuffix(rules.cgroup_file_suffix)
        return "." in file_name and scope in ("", name)
    if key in rules.known_keys:  # some have a slash of their own, and no scope
        return True
    return base in rules.known_keys and scope in ("", "pod", f"container.{name}", name)


class _ProfileMatch:
    """The pods that get a profile without naming it."""

    def __init__(self, table: object) -> None:
        self._namespaces = _strings(table, "namespaces", "*")
        self._open_to = _strings(table, "open_to", "*")
        self._handlers = _strings(table, "handlers", "*")
        self.strict: bool = _get(table, "strict", False)
        self.can_wait: bool = _get(table, "can_wait", False)
        self.labels: dict[str, object] = _get(table, "labels", {})
        self.annotations: dict[str, object] = _get(table, "annotations", {})

    def may_apply_to(self, pod: PodFacts) -> bool:
        if not (matches(pod.namespace, self._namespaces) and matches(pod.namespace, self._open_to)):
            return False
        if pod.partial:
            return True
        return (
            matches(pod.runtime_handler, self._handlers)
            and _has_all(pod.labels, self.labels)
            and _has_all(pod.annotations, self.annotations)
        )

    def surely_applies_to(self, pod: PodFacts) -> bool:
        """For one that may apply. That is a guess with partial facts, and with a very long value."""
        if pod.partial:
            return not (self.labels or self.annotations) and "*" in self._handlers
        values = [pod.labels[key] for key in self.labels] + [pod.annotations[key] for key in self.annotations]
        return all(len(value) <= _LONGEST_COMPARED for value in values)


def _has_all(values: "Mapping[str, str]", patterns: dict[str, object]) -> bool:
    return all(key in values and _may_match(values[key], str(pattern)) for key, pattern in patterns.items())


def _may_match(value: str, pattern: str) -> bool:
    is_literal = not any(special in pattern for special in "*?[")
    if is_literal:
        return value == pattern
    return len(value) > _LONGEST_COMPARED or matches(value, [pattern])


def _get(table: object, key: str, default: object) -> "Any":
    """The value, which must have the default's type."""
    if not isinstance(table, dict):
        raise ValueError(f"the place for {key!r} is not an object")
    value = table.get(key, default)
    if type(value) is not type(default):
        raise ValueError(f"{key!r} is not a {type(default).__name__}")
    return value


def _strings(table: object, key: str, *default: str) -> list[str]:
    strings: list[str] = _get(table, key, list(default))
    if not all(isinstance(each, str) for each in strings):
        raise ValueError(f"{key!r} is not a list of strings")
    return strings
