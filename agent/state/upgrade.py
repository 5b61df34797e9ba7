"""Release 0.1.0 stored what a container lacks among its notes. This turns those into `Unmet`s.

The texts are that release's, and never change. A row is converted at each load, until it is written.
"""

import re

from agent.placement.records import Grant
from agent.policy import settings
from agent.policy.request import Request
from agent.problem import Reason, Unmet

_STARTED_UNDER_FALLBACK = Unmet(
    Reason.NEEDS_RESTART, "it started while the agent was away", "restart it to apply its settings"
)

_WORKED_OUT_NOW = r".* was skipped: it needs exclusive CPUs, but "
_IN_PART = r": (the only policies are|it does not set|it interleaves|the mode applies) "
_KEPT_SHARED = r"(.*); restart it to pin it( again)?"
# A pattern for the message and the remedy, the reason, and whether only a pinned container would have had it.
_UNMET = (
    (r"(.* wants reserved CPUs, but there are none); (.*)", Reason.SETTING_SKIPPED, False),
    (r"(the memory policy of .* was skipped: .*)()", Reason.SETTING_SKIPPED, True),
    (r"(cgroup \(.* was skipped: runtime handler .* is virtual); (.*)", Reason.SETTING_SKIPPED, False),
    (r"(.* was skipped: runtime handler .* is virtual); (.*)", Reason.SETTING_SKIPPED, True),
    (r"(its memory is not bound, since .*); (.*)", Reason.SETTING_SKIPPED, True),
    (r"(smt=off leaves it sharing a core); (.*)", Reason.SETTING_SKIPPED, True),
    (r"(.* was skipped: .* in whole cores, but .*); (.*)", Reason.SETTING_SKIPPED, True),
    (r"(it will be refused when it restarts: .*)()", Reason.SETTINGS_REFUSED, False),
    (r"(it was created while bayplan was away, and lacks .*); (.*)", Reason.NEEDS_RESTART, False),
    (r"(it started while the agent was away); (.*)", Reason.NEEDS_RESTART, False),
)


def of_grant(grant: Grant) -> Grant:
    if not (grant.request.notes or grant.why.notes):
        return grant
    request = _with_kept_shared(grant.request)
    notes, unmet = _sorted_out(request.notes)
    request = request._replace(notes=notes).lacking(*unmet)
    notes, unmet = _sorted_out(grant.why.notes)
    why = grant.why._replace(notes=notes, unmet=(*grant.why.unmet, *unmet))
    return grant._replace(request=request, why=why)


def has_request(grant: Grant) -> bool:
    """That release kept none for a container that the fallback had passed. Synchronize adopts it anew."""
    return _STARTED_UNDER_FALLBACK not in grant.request.unmet


def _with_kept_shared(request: Request) -> Request:
    """That release forgot which pool such a container had asked for."""
    for note in request.notes:
        if match := re.fullmatch(_KEPT_SHARED, note):
            others = tuple(each for each in request.notes if each != note)
            return request._replace(wants=settings.EXCLUSIVE, notes=others).demoted(match[1])
    return request


def _sorted_out(stored: tuple[str, ...]) -> tuple[tuple[str, ...], list[Unmet]]:
    notes, unmet = [], []
    for note in stored:
        if found := _as_unmet(note):
            unmet.append(found)
        elif not re.match(_WORKED_OUT_NOW, note):
            notes.append(note)
    return tuple(notes), unmet


def _as_unmet(note: str) -> Unmet | None:
    if note.startswith("bayplan ignores"):  # the rest of it has a pod's own text, which could fit any pattern
        return Unmet(Reason.SETTING_SKIPPED, note, needs_pinning=True) if re.search(_IN_PART, note) else None
    for pattern, reason, needs_pinning in _UNMET:
        if match := re.fullmatch(pattern, note, re.DOTALL):
            return Unmet(reason, match[1], match[2], needs_pinning)
    return None
