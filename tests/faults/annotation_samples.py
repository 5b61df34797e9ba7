"""What a pod's author might write, for every annotation that there is."""

import collections
import contextlib
import functools
import re

from agent.errors import Refusal
from agent.policy import annotations, settings
from tests.faults.mutations import mutated

SCOPES = ["", "/pod", "/container.main", "/main"]
DEVICES = [
    *("/dev/fuse", "/dev/mem", "/dev/sda", "/dev/gpu0", "/dev/shared/card", "/dev/shared/*", "/dev/shared"),
    *("/dev/shared/link", "/dev/shared/hop", "/dev/shared/out", "/dev/shared/up/mem", "dev/mem"),
    *("/dev/shared/deep/card", "/dev/shared/../mem", "/dev/shared/./card", "/dev//mem", "/dev/../dev/mem"),
]
_NAMING = "profile.", "device-pools.", "cpu-pool.", "balloon."
_FORMS = "{}", "{}:/dev/fuse:rwm", "/dev/fuse:{}", "- path: {}"
_VALUES = [
    *("true", "false", "0", "10us", "performance", "2GHz-3GHz", "fifo:10", "fifo:99", "50%", "max_latency:5"),
    *("disable", "enable", "trusted", "gpu", "gpu=1", "memory.high=1G", "cpu.max=max", "memory.high=MUc="),
    *("memory.high=1G;cpuset.cpus=0", "memory.high/../cpu.max=max", "memlock=4096", "memlock=4097"),
    *("rtprio=9", "memlock=unlimited", "memlock=-1", "memlock=1:1Gi", "RLIMIT_MEMLOCK=4Ki,nofile=9"),
    *(f"- type: {kind}\n  hard: {hard}" for kind in ("memlock", "NICE") for hard in (4096, 4097, -1)),
    *(form.format(path) for path in DEVICES for form in _FORMS),
    '[{path: "/dev/fuse", type: "c", major: 1, minor: 1}]',
    '[{path: "/dev/fuse", type: "b", file_mode: 0666, uid: 0}]',
    *("{mode: MPOL_INTERLEAVE}", "{mode: MPOL_INTERLEAVE, nodes: allowed-mems}"),
    *("{policy: SCHED_FIFO, priority: 10}", "{policy: SCHED_RR, priority: 99}"),
    *('{"numaTopologyPolicy": "Restricted"}', '{"requiredCPUBindPolicy": "FullPCPUs"}'),
    *("{reload: {signal: HUP}}", "counted/seats=1", "numa"),
]


def _reading(key, value):
    return annotations.read({key: value}, "main")


@functools.cache
def taken():
    """For each key, the scopes and values that ask for something. A new key's refusal lists its values."""
    found = {}
    for key in sorted(annotations.KEYS):
        scopes, words = [], []
        for scope in SCOPES:
            try:
                scopes += (
                    [scope]
                    if any(_reading(key + scope, word) for word in ("?", "disable", "enable", "true", "numa"))
                    else []
                )
            except Refusal as refusal:
                if remedy := str(refusal).partition("cannot be")[2]:
                    scopes, words = [*scopes, scope], re.findall(r"[^\s,]+", remedy)
        found[key] = []
        for value in dict.fromkeys((*_VALUES, *words)) if scopes else ():
            with contextlib.suppress(Refusal):
                found[key] += [(scope, value) for scope in scopes] if _reading(key + scopes[0], value) else []
        assert found[key], f"add a value that {key} takes to this file"
    return found


def every_ask(spellings):
    """Each key with each value and scope, but only so many `spellings` of one meaning."""
    seen = collections.Counter()
    for key in sorted(taken(), key=lambda key: not key.endswith(settings.SUFFIX)):
        for number, (scope, value) in enumerate(taken()[key]):
            # Any text is a name, and one unknown name is as good as another.
            if key.startswith(_NAMING) and not value.startswith(("trusted", "gpu")):
                continue
            meaning = repr({name: it.value for name, it in _reading(key + scope, value).items()})
            seen[meaning] += 1
            if seen[meaning] <= spellings or number < 2:
                yield {key + scope: value}


def any_ask(chance, noise):
    """A few annotations together. `noise` is the share of them that is mangled."""
    asked = {}
    for key in chance.sample(sorted(taken()), chance.choice([1, 1, 2, 3])):
        scope, value = chance.choice(taken()[key])
        key += scope
        if chance.random() < noise:
            value = mutated(chance, chance.choice([value, value, value, chance.choice(_VALUES)]))
        if chance.random() < noise / 8:
            key = chance.choice([key.upper(), mutated(chance, key)])
        asked[key] = value
    return asked
