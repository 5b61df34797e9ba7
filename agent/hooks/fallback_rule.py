"""The relay's answers when the agent gives none, from a file that the agent keeps for it.

It only tells the containers that need no decision from those that do. When in doubt it refuses, since the
kubelet tries again, while a container that starts without its rlimits or devices never gets them.
"""

import _json

from agent.halt import halt
from agent.hooks import protocol
from agent.hooks.globs import matches
from agent.hooks.relay.protobuf import Message, field, nested

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


_SHARES_PER_CPU = 1024
_REMEDY = "the kubelet will try again, and `journalctl -u 'bayplan*'` on the node shows what is wrong"


class _Syntax:
    """The settings that the C scanner reads. The json package around it would bring in re and enum."""

    strict = True
    object_hook = object_pairs_hook = None
    parse_int = int
    parse_float = parse_constant = float


class _Match:
    """The pods that a profile applies to unasked."""

    def __init__(self, table: object, blind: bool) -> None:
        self._namespaces = [_names(table, key, "*") for key in ("namespaces", "open_to")]
        self._handlers = ["*"] if blind else _names(table, "handlers", "*")
        self._labels = {} if blind else {key: str(value) for key, value in _get(table, "labels", {}).items()}
        self._notes = {} if blind else {k: str(v) for k, v in _get(table, "annotations", {}).items()}

    def fits(self, pod: Message) -> bool:
        labels, notes = pod.mapping(5), pod.mapping(6)
        return (
            all(matches(pod.text(4), patterns) for patterns in self._namespaces)
            and matches(pod.text(7), self._handlers)
            and all(key in labels and matches(labels[key], [want]) for key, want in self._labels.items())
            and all(key in notes and matches(notes[key], [want]) for key, want in self._notes.items())
        )


class Rules:
    """The file's content. Raises ValueError if it is damaged.

    A door that is `blind` to a pod's labels, annotations and runtime handler has to take it that they match.
    """

    def __init__(self, text: str, blind: bool = False) -> None:
        syntax: Any = _Syntax
        try:
            content = _json.make_scanner(syntax)(text.lstrip(), 0)[0]
        # Python 3.11 raises SystemError when the json package is not there to describe the mistake.
        except (StopIteration, SystemError, RecursionError):
            raise ValueError("it is not JSON") from None
        self._shared: str = _get(content, "shared", "")
        self._pins_unasked = _get(content, "pin", "guaranteed") == "guaranteed"
        self._essential = _names(content, "essential")
        self._keys = [key.lower() for key in _names(content, "keys")]
        self._file_suffix: str = _get(content, "file_suffix", "")
        self._suffix: str = _get(content, "suffix", "")
        self._pinned = _names(content, "pinned")
        tuned = _get(content, "tuned", {})
        self._tuned = {container: _names(tuned, container) for container in tuned}
        self._adjust = bytes.fromhex(_get(content, "adjust", ""))
        self._matches = [_Match(match, blind) for match in _get(content, "matches", [])]
        self.host_root: str = _get(content, "host_root", "/")
        self.rlimits: dict[str, tuple[int, int]] = _get(content, "rlimits", {})

    def answer(self, kind: int, body: bytes) -> tuple[int, bytes]:
        """The reply to a Create, Update or Start, as the agent would frame it."""
        event = Message(body)
        pod, container = event.child(1), event.child(2)
        if kind == protocol.CREATE:
            return self._create(pod, container)
        if kind == protocol.UPDATE:
            return self._update(pod, container, event.child(3, 2))
        if (lists := self._tuned.get(container.text(1))) is not None:
            error = halt(lists)
            return _refuse(container, f"needs its CPUs tuned{error and f' and cannot be halted ({error})'}")
        return protocol.OK, b""

    def _create(self, pod: Message, container: Message) -> tuple[int, bytes]:
        if not matches(pod.text(4), self._essential):
            if wish := self._wish(pod, container.text(3)):
                return _refuse(container, wish)
            if self._pins_unasked and _pinnable(pod, container.child(11, 3, 2)):
                return _refuse(container, "needs exclusive CPUs")
        # A decoder merges messages that are joined.
        adjustment = self._adjust + (nested((6, 2, 2, 6), self._shared) if self._shared else b"")
        return protocol.OK, field(1, adjustment)

    def _update(self, pod: Message, container: Message, wanted: Message) -> tuple[int, bytes]:
        if container.text(1) in self._pinned:
            return _refuse(container, "has exclusive CPUs that an update may change")
        cpu = wanted if wanted.child(1).number(1) else container.child(11, 3, 2)
        if _pinnable(pod, cpu) and (self._pins_unasked or self._wish(pod, container.text(3))):
            return _refuse(container, "may need exclusive CPUs after this update")
        if wanted.text(6) and self._shared:
            return protocol.OK, field(1, field(1, container.blob(1)) + nested((2, 1, 2, 6), self._shared))
        return protocol.OK, b""

    def _wish(self, pod: Message, name: str) -> str:
        """What the container asks for beyond its CPU request, if anything."""
        for key in pod.mapping(6):
            folded, name = key.strip().lower(), name.lower()
            base, _, scope = folded.partition("/")
            if self._suffix and base.rstrip().endswith(self._suffix):
                # The agent would refuse a misspelt key or scope, so these count too.
                applies = scope == f"container.{name}" or not scope.startswith("container.")
            elif self._file_suffix and base.endswith(self._file_suffix):
                applies = "." in base.removesuffix(self._file_suffix) and scope in ("", name)
            else:
                known = base in self._keys and scope in ("", "pod", f"container.{name}", name)
                applies = known or folded in self._keys
            if applies:
                return f"has the annotation {key[:120]!r}"
        return "falls under a profile" if any(match.fits(pod) for match in self._matches) else ""


class Fallback:
    """Reads the first usable file anew for each answer, which is rare, so none is ever stale."""

    def __init__(self, directories: list[str], log: "Callable[[str], None]") -> None:
        self._paths = [f"{directory}/{protocol.FALLBACK}" for directory in directories]
        self._log = log

    def answer(self, kind: int, body: bytes | bytearray) -> tuple[int, bytes]:
        rules = self.rules() if kind in (protocol.CREATE, protocol.UPDATE, protocol.START) else None
        try:
            return rules.answer(kind, bytes(body)) if rules else (protocol.OK, b"")
        except protocol.ProtocolError as error:
            return protocol.REFUSED, f"the runtime's request is unreadable ({error}); {_REMEDY}".encode()

    def rules(self, blind: bool = False) -> Rules | None:
        for path in self._paths:
            try:
                with open(path, "rb") as file:
                    return Rules(file.read().decode(), blind)
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                self._log(f"ignoring {path} until the agent writes it again: {error}")
        return None


def _pinnable(pod: Message, cpu: Message) -> bool:
    """Whether the pod is Guaranteed, which only its cgroup shows, and the request is whole CPUs."""
    parent, shares = pod.child(8).text(3), cpu.child(1).number(1)
    guaranteed = "kubepods-pod" in parent.replace("/", "-")
    return guaranteed and shares > 0 and shares % _SHARES_PER_CPU == 0


def _refuse(container: Message, reason: str) -> tuple[int, bytes]:
    sentence = f"container {container.text(3)!r} {reason}, but the node's agent is not answering; {_REMEDY}"
    return protocol.REFUSED, sentence.encode()


def _get(table: object, key: str, default: object) -> "Any":
    if not isinstance(table, dict):
        raise ValueError(f"the place for {key!r} is not an object")
    value = table.get(key, default)
    if type(value) is not type(default):
        raise ValueError(f"{key!r} is not a {type(default).__name__}")
    return value


def _names(table: object, key: str, *default: str) -> list[str]:
    names: list[str] = _get(table, key, list(default))
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{key!r} is not a list of strings")
    return names
