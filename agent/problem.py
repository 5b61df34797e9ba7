"""A problem: something that is wrong on this node now, and what to do about it."""

from collections.abc import Collection, Iterator, Sequence
from enum import StrEnum, auto
from typing import NamedTuple


class Reason(StrEnum):
    """The kind of a problem. Code tells problems apart by this, never by their words."""

    BAD_CONFIGURATION = auto()
    CHECKPOINT_FAILED = auto()
    FALLBACK_FILE_STALE = auto()
    BYPASS_ON = auto()
    NOT_SYNCHRONIZED = auto()
    RELAY_STOPPED = auto()
    RELAY_DISCONNECTED = auto()
    PUBLISHER_FAILED = auto()
    POLL_FAILED = auto()
    REFUSAL_LOOP = auto()
    RESTART_REFUSED = auto()
    RESTART_CHECK_FAILED = auto()
    MACHINE_UNCLEAR = auto()
    HOST_WRITE_FAILED = auto()
    CPUS_NOT_EFFECTIVE = auto()
    CPUSET_DRIFTED = auto()
    TUNING_DRIFTED = auto()
    CRIO_DID_NOT_APPLY = auto()
    CRIO_SHARES_PINNED_CPUS = auto()
    INTERRUPT_NOT_MOVED = auto()
    LAYOUT_BROKEN = auto()
    SANDBOX_NOT_CONFINED = auto()
    SETTING_SKIPPED = auto()
    SETTINGS_REFUSED = auto()
    NEEDS_RESTART = auto()
    CPU_REQUEST_UNCLEAR = auto()
    CPUS_OFFLINE = auto()
    NO_SHARED_CPUS = auto()
    REQUESTS_DO_NOT_FIT = auto()
    GROUP_WIDENED = auto()
    POOL_SIZE_WRONG = auto()
    POD_CPUS_MISSING = auto()
    POD_QUOTA_KEPT = auto()
    RESIZE_NOT_FOLLOWED = auto()
    PINNED_ON_RESERVED = auto()
    KUBELET_MANAGER_ON = auto()
    KUBELET_UNREADABLE = auto()
    OTHER_NRI_PLUGIN = auto()
    RUNTIME_EDITS_LOST = auto()
    MEMORY_SHORT = auto()
    PLUGIN_MISSING = auto()
    PLUGIN_FAILED = auto()
    PLUGIN_SLOW = auto()
    PLUGIN_RELEASE_FAILED = auto()
    DEVICE_UNHEALTHY = auto()


class Unmet(NamedTuple):
    """Something that a container asked for and runs without. It is stored with the grant."""

    reason: str  # a `Reason`, or one that only a later release knows
    message: str
    remedy: str = ""
    needs_pinning: bool = False  # a sidecar would not have had it anyway, so it is no loss to one

    @property
    def sentence(self) -> str:
        return f"{self.message}; {self.remedy}" if self.remedy else self.message


class Problem(NamedTuple):
    reason: str  # a `Reason`, or one that only a later release knows
    message: str
    remedy: str = ""  # in the list, it is never empty
    container: str = ""  # NAMESPACE/POD/NAME, or NAMESPACE/POD for a whole pod; empty for the node
    since: float = 0  # by the ledger's clock. If its source does not know, when the list first had it

    def with_remedy(self) -> "Problem":
        """A message that comes without one, such as a refusal, usually ends with it."""
        if self.remedy:
            return self
        message, semicolon, remedy = self.message.rpartition("; ")
        if not semicolon:
            return self._replace(remedy="change the pod or the configuration")
        return self._replace(message=message, remedy=remedy)

    @property
    def names(self) -> tuple[str, str, str]:
        return names_in(self.container)

    @property
    def text(self) -> str:
        return f"{self.message}; {self.remedy}" if self.remedy else self.message

    @property
    def sentence(self) -> str:
        return f"{self.container}: {self.text}" if self.container else self.text


def names_in(label: str) -> tuple[str, str, str]:
    """The namespace, the pod and the container."""
    namespace, _, rest = label.partition("/")
    pod, _, name = rest.partition("/")
    return namespace, pod, name


_RELAY_DOWN = frozenset({Reason.RELAY_STOPPED, Reason.RELAY_DISCONNECTED})
CURED_BY_RESTART = frozenset({Reason.NEEDS_RESTART, Reason.POD_CPUS_MISSING})
_NOT_YET = f"solve its problem {Reason.RESTART_REFUSED} first, and only then restart it"


def merged(problems: Sequence[Problem], restartable: Collection[str]) -> Iterator[Problem]:
    """Each source knows only its own part. This leaves one entry for a cause, and no remedy that does harm.

    `restartable` are the containers whose settings were refused, and which the dry run admits now.
    """
    refused = {each.container for each in problems if each.reason == Reason.RESTART_REFUSED}
    relay_is_down = any(each.reason in _RELAY_DOWN for each in problems)
    for each in problems:
        if each.reason == Reason.NOT_SYNCHRONIZED and relay_is_down:
            continue
        if each.reason == Reason.SETTINGS_REFUSED and each.container in refused:
            continue
        if each.reason == Reason.SETTINGS_REFUSED and each.container in restartable:
            message, remedy = (
                "it runs without its settings, which are permitted now",
                "restart it to apply them",
            )
            yield each._replace(reason=Reason.NEEDS_RESTART, message=message, remedy=remedy)
        elif each.reason in CURED_BY_RESTART and each.container in refused:
            yield each._replace(remedy=_NOT_YET)
        else:
            yield each
