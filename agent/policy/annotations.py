"""A pod's annotations, turned into the settings of one of its containers. Annotations are untrusted."""

from collections.abc import Mapping, Sequence

from agent.errors import Refusal, quoted
from agent.policy import peers, settings, tuning, values
from agent.policy.peers import Spelling
from agent.policy.settings import Setting
from agent.workload import Runtime

SUFFIX = ".bayplan"
LONGEST = 16384

_OWN = {
    f"{tuning.spelt(name)}{SUFFIX}": (name, parser)
    for name, parser in {"profile": values.name, **settings.PARSERS}.items()
}
# For each setting, the first spelling that has something to say wins.
_SPELLINGS = (*(Spelling(name, (key,), parser) for key, (name, parser) in _OWN.items()), *peers.SPELLINGS)
# CRI-O shows a plugin only those of its keys that it will act on itself.
_BESIDE_CRIO = [spelling for spelling in _SPELLINGS if not spelling.crio_applies]
_CRIOS_FOR_CPUS = [s for s in _SPELLINGS if s.crio_applies and s.setting not in ("devices", "cgroup")]

# Every key that can ask for something, without its scope.
KEYS = frozenset(key for spelling in _SPELLINGS for key in spelling.keys)


def read(annotations: Mapping[str, str], container: str, runtime: Runtime) -> dict[str, Setting]:
    return _read(annotations, container, _BESIDE_CRIO if runtime.is_crio else _SPELLINGS)


def left_to_crio(annotations: Mapping[str, str], container: str) -> dict[str, Setting]:
    """What CRI-O will do to whichever CPUs it finds in the container's spec."""
    found = _read(annotations, container, _CRIOS_FOR_CPUS)
    return {
        name: it for name, it in found.items() if name not in tuning.PARSERS or tuning.asks(name, it.value)
    }


def _read(
    annotations: Mapping[str, str], container: str, spellings: Sequence[Spelling]
) -> dict[str, Setting]:
    ours = {key: text for key, text in annotations.items() if _is_ours(key, container)}
    found: dict[str, tuple[int, Setting]] = {}
    for spelling in spellings if ours else ():
        for scope, key in ((scope, key) for scope in spelling.scopes for key in spelling.keys):
            if (key := key + scope.format(container)) in ours:
                breadth = peers.BREADTH[scope]
                value = _parse(spelling, key, ours[key])
                if value is not None and breadth < found.get(spelling.setting, (len(peers.BREADTH),))[0]:
                    found[spelling.setting] = breadth, Setting(value, f"annotation {key}", breadth == 0)
                break
    return {name: setting for name, (_, setting) in found.items()}


def _is_ours(key: str, container: str) -> bool:
    """Refuses a misspelt key of ours, which would otherwise start the container without its setting."""
    base, slash, scope = key.partition("/")
    if base.endswith(SUFFIX):
        if scope.startswith("container.") and scope != f"container.{container}":
            return False
        if base not in _OWN:
            raise Refusal(f"annotation {quoted(key)} is unknown; use {values.listed(_OWN)}")
        if slash and scope not in ("pod", f"container.{container}"):
            raise Refusal(f"annotation {quoted(key)} has no known scope; end it in /container.NAME or /pod")
    return base in KEYS


def _parse(spelling: Spelling, key: str, text: str) -> object:
    if len(text) > LONGEST:
        raise Refusal(f"annotation {key} has {len(text)} characters; shorten it to {LONGEST} or fewer")
    try:
        return spelling.parser(text)
    except ValueError as error:
        raise Refusal(f"annotation {key} cannot be {quoted(text)}: {error}") from None
