"""What the list of problems cannot work out anew, kept in the run directory across the agent's exits.

The file is read when it is first needed, and written when the list is made, so no reply waits for a write.
No decision depends on it: without it, entries get a later time, or come back at the next check.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from agent import files
from agent.environment import Environment
from agent.problem import Problem
from agent.state import codec

FILE = "problems.json"


class Listed(NamedTuple):
    """An entry of the list as it was last made."""

    reason: str
    container: str
    digest: int  # of the message
    since: float


class Retrying(NamedTuple):
    """A refused container whose pod has not been seen to end."""

    sandbox: str
    pod_cgroup: str
    since: float


class Restarts(NamedTuple):
    """The result of the last dry run."""

    inputs: int = 0  # the digest of the configuration and the machine
    refusals: Mapping[str, str] = {}  # by container id
    failure: str = ""
    restartable: tuple[str, ...] = ()  # the ids of those whose settings were refused, and are not any more


class Content(NamedTuple):
    boot: str = ""
    listed: tuple[Listed, ...] = ()
    retrying: Mapping[str, Retrying] = {}  # by container key
    drifted: tuple[str, ...] = ()  # the ids of the containers in which the last search found drift
    restarts: Restarts = Restarts()
    publisher_failure: str = ""


class ProblemFile:
    def __init__(self, environment: Environment) -> None:
        self._environment, self._path = environment, os.path.join(environment.run_dir, FILE)
        self._saved = Content(environment.boot)
        self.findings = 0  # counts the changes, other than those that the making of the list brings
        self.listings = 0  # counts the times that an entry has come or gone
        self.on_listing: Callable[[], None] = lambda: None

    @cached_property
    def content(self) -> Content:
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            found: Content = codec.decoder(Content)(json.loads(files.read(self._path) or ""))
            if found.boot == self._environment.boot:
                self._saved = found
        return self._saved

    def keep(self, content: Content) -> None:
        if content != self.content:
            self.content = content
            self.findings += 1

    def dated(self, problems: Sequence[Problem]) -> list[Problem]:
        """The whole list, with a time in each entry. An entry whose words change keeps its time."""
        before, now = self.content.listed, self._environment.now()
        keys = [(each.reason, each.container, _digest(each.message)) for each in problems]
        same = {each[:3]: each.since for each in before}
        current = set(keys)
        reworded = {each[:2]: each.since for each in before if each[:3] not in current}
        dated = [
            each._replace(since=each.since or same.get(key) or reworded.get(key[:2]) or now)
            for each, key in zip(problems, keys, strict=True)
        ]
        listed = tuple(Listed(*key, each.since) for each, key in zip(dated, keys, strict=True))
        self.content = self.content._replace(listed=listed)
        self.save()
        if [each[:2] for each in listed] != [each[:2] for each in before]:
            self.listings += 1
            self.on_listing()
        return dated

    def save(self) -> None:
        if self.content != self._saved:
            with contextlib.suppress(OSError):  # the checkpoint's entry reports a full run directory
                files.replace(self._path, json.dumps(codec.encode(self.content)))
                self._saved = self.content


def _digest(message: str) -> int:
    return zlib.crc32(message.encode(errors="replace"))
