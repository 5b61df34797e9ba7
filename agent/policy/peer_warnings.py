"""Warnings of the peers' annotations that bayplan does not honour, or only in part."""

from typing import NamedTuple

from agent.errors import Refusal, counted, quoted
from agent.policy import annotations, crio, peer_keys, settings
from agent.policy.config import Config
from agent.policy.peer_keys import Spelling
from agent.policy.peer_values import Partly
from agent.policy.values import listed
from agent.workload import Container, Runtime

MOST = 5  # for one container

_NO_FEATURE = "it has no such feature; remove the key, or keep the plugin that reads it"
_CLASS = "it has no classes; put the settings in a profile, and name that in profile.bayplan"
_NO_POOLS = "this node has no named pools; add one of that name to [cpu_pools]"
_PATHS = "all of a container's devices count, and none of its mounts"
_WHY = {
    **{f"{name}{peer_keys.POLICY}": _CLASS for name in ("cpu-class", "scheduling-class")},
    f"class{peer_keys.CGROUP_FILE}": _CLASS,
    "class.memory-policy.nri.io": _CLASS,
    f"allow.topologyhints{peer_keys.POLICY}": _PATHS,
    f"deny.topologyhints{peer_keys.POLICY}": _PATHS,
    f"irq-affinity{peer_keys.POLICY}": (
        "it steers no single interrupt; interrupts.bayplan keeps them all away"
    ),
    "resource-policy.nri.io": "it has no affinities; numa-scope.bayplan: pod keeps a pod together",
    "noderesource.dev": "it takes a container's requests from the runtime",
    "scheduling.koordinator.sh": "it chooses the CPUs on the node, not in the scheduler",
    "target.workload.openshift.io": "give this workload a profile with the key in match.annotations",
    "resources.workload.openshift.io": "it sets no CPU shares or quotas, and chooses the cpuset itself",
    "required-plugins.noderesource.dev": "the runtime checks it; list bayplan for what it replaces",
}
# Words in the keys that only state a wish. Of Koordinator's, all that a pod can require is honoured.
_WISHES = ("prefer", "hints", "burstable", "koordinator")


class Ignored(NamedTuple):
    text: str
    # It asks for a setting that bayplan has. Any other key may be served by another plugin.
    is_loss: bool = False


def notes(container: Container, runtime: Runtime, config: Config, profile: str = "") -> list[str]:
    return [each.text for each in ignored(container, runtime, config, profile)]


def ignored(container: Container, runtime: Runtime, config: Config, profile: str) -> list[Ignored]:
    """There is none for the keys by which the container's profile was matched."""
    given = container.pod.annotations
    match = config.profiles[profile].match if profile in config.profiles else None
    keys = annotations.relevant(given)
    if not keys or annotations.beyond_budget(given, keys):  # which is a refusal
        return []
    found = []
    for key, folded in sorted(keys):
        if match and key in match.annotations:
            continue
        why = _why(key, folded, given[key], container.name.lower(), runtime, config)
        if isinstance(why, Partly):
            part = "" if why.value is None else " part of"
            text = f"bayplan ignores{part} annotation {_shown(key)}: {why.why}"
            found.append(Ignored(text, _is_loss(folded, why)))
        elif why:
            found.append(Ignored(f"bayplan ignores annotation {_shown(key)}: {why}"))
        elif crio.skips(container, runtime, key):
            why = "CRI-O tunes only whole CPUs in a Guaranteed pod; request those, or remove the key"
            found.append(Ignored(f"bayplan ignores annotation {_shown(key)}: {why}", is_loss=True))
    if len(found) > MOST:
        found.sort(key=lambda each: not each.is_loss)
        rest = counted(len(found) - MOST + 1, "more annotation")
        found[MOST - 1 :] = [Ignored(f"bayplan ignores {rest} of other projects")]
    return found


def _is_loss(folded: str, why: Partly) -> bool:
    spelling, _ = annotations.spelling_of(folded)
    if spelling and spelling.setting in ("realtime", "memory_policy"):
        return True
    base = folded.partition("/")[0]
    return why.value is None and not any(word in base for word in _WISHES)


def _shown(key: str) -> str:
    return key if key.isprintable() and len(key) <= 120 else quoted(key)


def _why(key: str, folded: str, text: str, container: str, runtime: Runtime, config: Config) -> str | Partly:
    base = folded.partition("/")[0]
    spelling, scope = annotations.spelling_of(folded)
    if base.endswith(settings.SUFFIX):  # a mistake in one of ours is a refusal
        return ""
    if scope.startswith("/container.") and scope != f"/container.{container}":
        return ""
    # Where a container's name can follow the slash, any other word may be a neighbour's.
    by_name = "/{}" in spelling.scopes if spelling else base.endswith((peer_keys.CGROUP_FILE, ".crio.io"))
    by_name |= base == "resources.workload.openshift.io"
    if by_name and scope not in ("", "/pod", f"/{container}", f"/container.{container}"):
        return ""
    if base == peer_keys.BALLOON_KEY and not config.cpu_pools:
        return _NO_POOLS
    if spelling:
        return _about_known(spelling, key, scope, text, container)
    if key.startswith("io.kubernetes.cri-o.UnifiedCgroup.") and crio.reads_name_after_dot(runtime):
        return ""
    if base.startswith(peer_keys.BEGINNINGS):
        return "CRI-O reads no such key; a container's name goes after a slash"
    return "" if _is_the_runtimes(base, text, runtime) else _WHY.get(base, _NO_FEATURE)


def _is_the_runtimes(base: str, text: str, runtime: Runtime) -> bool:
    if base == "resources.workload.openshift.io":
        return runtime.is_crio and "cpuset" not in text
    if base == "required-plugins.noderesource.dev":
        return "bayplan" in text
    return base.startswith("tolerate-missing-") or (runtime.is_crio and base.endswith(".crio.io"))


def _about_known(spelling: Spelling, key: str, scope: str, text: str, container: str) -> str | Partly:
    if scope not in [each.format(container) for each in spelling.scopes]:
        scopes = (f"with {each.format('NAME')}" if each else "bare" for each in spelling.scopes)
        return f"its own project does not read that scope either; write it {listed(scopes)}"
    try:
        value = annotations.parse(spelling, key, text)
    except Refusal:  # which `annotations.read` raises too, unless a narrower scope hides this one
        return ""
    return value if isinstance(value, Partly) else ""
