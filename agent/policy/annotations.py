"""A pod's annotations, turned into the settings of one of its containers. Annotations are untrusted.

Keys are read in any letter case. That is done here, before any permission is looked at.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agent.errors import Refusal, quoted
from agent.policy import peer_keys, settings, values
from agent.policy.config import Config
from agent.policy.peer_keys import Spelling
from agent.policy.peer_values import Partly
from agent.policy.settings import SUFFIX, Setting
from agent.policy.values import as_configured
from agent.workload import Container

if TYPE_CHECKING:
    from agent.policy.notifiers import Notifier

LONGEST = 16384
# The budget of one pod, for our keys and the peers' in all scopes.
MOST_KEYS, MOST_CHARACTERS, MOST_SEPARATORS = 512, 65536, 4096
_SEPARATORS = "\n\r\x85\u2028\u2029,:-?[{"  # YAML is slow for each item, and every item needs one of these
_MOST_FILES = 64
_NOTIFIERS = f"notifiers{SUFFIX}"


def _notifiers(text: object) -> object:
    from agent.policy import notifiers

    return notifiers.parse(str(text))


_PARSERS: dict[str, values.Parser] = {
    "profile": values.name,
    **{name: row.parser for name, row in settings.TABLE.items()},
    "notifiers": _notifiers,
}
_OWN = {f"{settings.public_name(name)}{SUFFIX}": (name, parser) for name, parser in _PARSERS.items()}
# For each setting, the first spelling that has something to say wins.
_SPELLINGS = (*(Spelling(name, (key,), parser) for key, (name, parser) in _OWN.items()), *peer_keys.SPELLINGS)
_ENDINGS = (SUFFIX, *peer_keys.ENDINGS)
_MARKERS = (*_ENDINGS, *peer_keys.BEGINNINGS)

# Every key that can ask for something, without its scope, but for memory-qos's.
KEYS = frozenset(key for spelling in _SPELLINGS for key in spelling.keys)
# Those of them for which no container needs to wait for the agent.
CAN_WAIT = frozenset(
    key
    for spelling in _SPELLINGS
    if spelling.setting in settings.TABLE and settings.TABLE[spelling.setting].can_wait
    for key in spelling.keys
)
# With KEYS, shell patterns for all that is read or warned of, for a runtime that has to be told.
PATTERNS = (
    "*." + "".join(f"[{letter.upper()}{letter}]" for letter in SUFFIX[1:]),
    *(f"*{ending}" for ending in peer_keys.ENDINGS),
)
_BY_KEY = {key.lower(): spelling for spelling in reversed(_SPELLINGS) for key in spelling.keys}

Keys = tuple[tuple[str, str], ...]  # each as typed, and in lower case
Typed = dict[str, tuple[str, str]]  # from a key in lower case to the key as typed, and its value


def read(annotations: Mapping[str, str], container: str) -> dict[str, Setting]:
    if not (keys := relevant(annotations)):
        return {}
    if why := beyond_budget(annotations, keys):
        raise Refusal(why)
    name = container.lower()
    typed = _folded(annotations, keys, name)
    found = _read(typed, name, _SPELLINGS)
    _add_cgroup_files(found, typed, name)
    return {name: setting for name, (_, setting) in found.items()}


def in_any_scope(annotations: Mapping[str, str], setting: str) -> Iterator[Any]:
    """Each valid value that one of the pod's containers may get for a setting."""
    keys = relevant(annotations)
    if beyond_budget(annotations, keys):
        return
    for key, folded in keys:
        spelling, _ = spelling_of(folded)
        if spelling and spelling.setting == setting:
            with contextlib.suppress(Refusal):
                yield parse(spelling, key, annotations[key])


def fitted(asked: dict[str, Setting], container: Container, config: Config) -> dict[str, Setting]:
    """With names as the configuration spells them, and what depends on the container's request."""
    asked = dict(asked)
    if profile := asked.get("profile"):
        asked["profile"] = profile._replace(value=as_configured(profile.value, config.profiles))
    if pools := asked.get("device_pools"):
        counts = {as_configured(pool, config.device_pools): count for pool, count in pools.value.items()}
        asked["device_pools"] = pools._replace(value=counts)
    if (balloon := asked.pop(peer_keys.BALLOON, None)) and config.cpu_pools:
        _add_balloon(asked, balloon, config)
    if pool := asked.get("cpu_pool"):
        asked["cpu_pool"] = pool._replace(value=as_configured(pool.value, config.cpu_pools))
    whole, fraction = divmod(container.size.millicpus, 1000)
    unshared = asked.pop(peer_keys.NOT_SHARED, None)
    if unshared and whole and container.pod.guaranteed and "cpus" not in asked:
        meaning = "plus_shared" if fraction else settings.OPT_IN
        asked.setdefault(meaning, unshared._replace(container_scoped=False))
    return asked


def _add_balloon(asked: dict[str, Setting], balloon: Setting, config: Config) -> None:
    """Balloons has two types that need no definition. A pool of such a name replaces that type, as there."""
    name, setting = "cpu_pool", balloon
    built_in = peer_keys.BUILT_IN_BALLOONS.get(balloon.value.lower())
    if built_in and as_configured(balloon.value, config.cpu_pools) not in config.cpu_pools:
        name, setting = "cpus", balloon._replace(value=built_in)
    if all(setting.overrides(asked[own]) for own in {name, "cpu_pool"} & asked.keys()):
        asked[name] = setting


def relevant(annotations: Collection[str]) -> Keys:
    """Our keys and the peers', as typed and in lower case."""
    # A search through all the keys at once is all that most pods pay.
    if not any(map(" ".join(annotations).lower().__contains__, _MARKERS)):
        return ()
    return _relevant(tuple(annotations))


@functools.lru_cache(maxsize=1)  # each reader asks, for each container
def _relevant(keys: tuple[str, ...]) -> Keys:
    return tuple(
        (key, key.strip().lower())
        for key in keys
        if (base := key.partition("/")[0].strip().lower()).endswith(_ENDINGS)
        or base.startswith(peer_keys.BEGINNINGS)
    )


def beyond_budget(annotations: Mapping[str, str], keys: Keys) -> str:
    """Why reading these keys of a pod would hold up other pods. Empty if it would not."""
    which = "for bayplan and for the projects whose keys it reads"
    if len(keys) > MOST_KEYS:
        return f"its pod has {len(keys)} annotations {which}; keep at most {MOST_KEYS}"
    text = "".join([annotations[key] for key, _ in keys])
    if (length := len(text) + sum(len(key) for key, _ in keys)) > MOST_CHARACTERS:
        what = f"{length} characters; shorten them to {MOST_CHARACTERS} or fewer"
    elif (separators := sum(map(text.count, _SEPARATORS))) > MOST_SEPARATORS:
        what = f"{separators} line breaks and separators such as , : - [ {{; keep at most {MOST_SEPARATORS}"
    else:
        return ""
    longest = max((key for key, _ in keys), key=lambda key: len(annotations[key]))
    return f"its pod's annotations {which}, of which {quoted(longest)} is the longest, together have {what}"


def spelling_of(key: str) -> tuple[Spelling | None, str]:
    """For a key in lower case, how it is read, if at all, and its scope with the slash."""
    if key in _BY_KEY:
        return _BY_KEY[key], ""
    base, slash, scope = key.partition("/")
    return _BY_KEY.get(base) or peer_keys.for_cgroup_file(base), slash + scope


def parse(spelling: Spelling, key: str, text: str) -> object:
    if len(text) > LONGEST:
        raise Refusal(f"annotation {key} has {len(text)} characters; shorten it to {LONGEST} or fewer")
    text = text.removeprefix("\ufeff")
    # The first line's indentation is part of a YAML value.
    text = text.rstrip() if "\n" in text.strip() else text.strip()
    text = text.lower() if spelling.any_case else text
    try:
        return spelling.parser(text)
    except ValueError as error:
        raise Refusal(f"annotation {key} cannot be {quoted(text)}: {error}") from None


def _folded(annotations: Mapping[str, str], keys: Keys, container: str) -> Typed:
    """Refuses a mistyped key of ours, which would otherwise start the container without its setting."""
    typed: Typed = {}
    for key, folded in keys:
        spelling, scope = spelling_of(folded)
        if scope.startswith("/container.") and scope != f"/container.{container}":
            continue
        applies = spelling and scope in [each.format(container) for each in spelling.scopes]
        if not applies and folded.partition("/")[0].rstrip().endswith(SUFFIX):
            if not spelling:
                raise Refusal(f"annotation {quoted(key)} is unknown; use {values.listed(_OWN)}")
            raise Refusal(f"annotation {quoted(key)} has no known scope; end it in /container.NAME or /pod")
        if applies and folded in typed:
            both = " and ".join(map(quoted, sorted((key, typed[folded][0]))))
            raise Refusal(f"annotations {both} differ only in letter case; keep one")
        # Messages have room for any real key, but the name of a cgroup file is the pod's own text.
        plain = key.strip().isprintable() and len(key) < 160
        typed[folded] = key.strip() if plain else quoted(key), annotations[key]
    return typed


def _read(typed: Typed, container: str, spellings: Sequence[Spelling]) -> dict[str, tuple[int, Setting]]:
    """Each setting with the breadth of its scope."""
    found: dict[str, tuple[int, Setting]] = {}
    final: set[str] = set()
    present = {*typed, *(key.partition("/")[0] for key in typed)}
    for spelling in spellings:
        if present.isdisjoint(map(str.lower, spelling.keys)) or spelling.setting in final:
            continue
        if not (hit := _lookup(typed, container, spelling)):
            continue
        breadth, key, text = hit
        value = parse(spelling, key, text)
        value = value.value if isinstance(value, Partly) else value
        is_narrowest = spelling.setting not in found or breadth < found[spelling.setting][0]
        if value is not None and is_narrowest:
            found[spelling.setting] = breadth, Setting(value, f"annotation {key}", breadth == 0)
            if spelling.final:
                final.add(spelling.setting)
    return found


def _lookup(typed: Typed, container: str, spelling: Spelling) -> tuple[int, str, str] | None:
    for scope in spelling.scopes:
        ending = scope.format(container)
        for key in spelling.keys:
            if hit := typed.get(key.lower() + ending):
                return peer_keys.BREADTH[scope], *hit
        if spelling.hidden_by and spelling.hidden_by + ending in typed:
            break
    return None


def _add_cgroup_files(found: dict[str, tuple[int, Setting]], typed: Typed, container: str) -> None:
    """Each of memory-qos's keys has its own scope, so they compete with the other spellings file by file."""
    bases = sorted({key.partition("/")[0] for key in typed})
    spellings = list(filter(None, map(peer_keys.for_cgroup_file, bases)))
    if len(spellings) > _MOST_FILES:
        raise Refusal(f"its pod has {len(spellings)} annotations of memory-qos; keep at most {_MOST_FILES}")
    other_breadth, other = found.get("cgroup", (0, None))
    for spelling in spellings:
        for breadth, one in _read(typed, container, [spelling]).values():
            if other and one.value.keys() <= other.value.keys() and other_breadth <= breadth:
                continue
            if "cgroup" in found:
                _, before = found["cgroup"]
                origin = before.origin.removesuffix(" or another") + " or another"
                container_scoped = before.container_scoped or one.container_scoped
                one = Setting(before.value | one.value, origin, container_scoped)
            found["cgroup"] = breadth, one


def declared_notifiers(given: Mapping[str, str], container: str) -> "dict[str, Notifier]":
    """One container's, by name, whatever else is wrong with its pod's annotations. Raises Refusal."""
    ours = {
        key: given[key] for key, folded in relevant(given) if folded.partition("/")[0].rstrip() == _NOTIFIERS
    }
    setting = read(ours, container).get("notifiers")
    return setting.value if setting else {}
