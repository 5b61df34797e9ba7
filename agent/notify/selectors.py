"""Parses and matches Kubernetes' label selectors. No I/O."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agent.errors import quoted

_LONGEST = 4096
_OPERATORS = {"In": "in", "NotIn": "notin", "Exists": "", "DoesNotExist": "!"}
_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[a-z0-9][a-z0-9.-]{{0,252}}/)?{_WORD}"
_VALUE = rf"(?:{_WORD})?"
# Each has a key, an operator and values. Runs of white space have been made single spaces.
_FORMS = (
    rf"(?P<operator>!?) ?(?P<key>{_KEY})(?P<values>)",
    rf"(?P<key>{_KEY}) ?(?P<operator>==?|!=) ?(?P<values>{_VALUE})",
    rf"(?P<key>{_KEY}) ?(?P<operator>[<>]) ?(?P<values>[0-9]{{1,18}})",
    rf"(?P<key>{_KEY}) (?P<operator>in|notin) ?\((?P<values>{_VALUE}(?:,{_VALUE})*)\)",
)


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...]

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "" | "!":
                return (value is None) == (self.operator == "!")
            case "<" | ">":
                if not re.fullmatch(r"[0-9]{1,18}", value or ""):
                    return False
                number, bound = int(value or 0), int(self.values[0])
                return number < bound if self.operator == "<" else number > bound
            case "!=" | "notin":  # which a pod without the label meets
                return value not in self.values
        return value in self.values


def parse(text: str) -> list[Requirement]:
    """Raises ValueError with the remedy."""
    if len(text) > _LONGEST:
        raise ValueError(f"the selector has {len(text)} characters; shorten it to {_LONGEST} or fewer")
    tidy = re.sub(r" ?([,()]) ?", r"\1", " ".join(text.split()))
    return [_requirement(part) for part in re.split(r",(?![^()]*\))", tidy)] if tidy else []


def of_object(selector: Mapping[str, Any]) -> list[Requirement]:
    """From the form that API objects have, which a schema has checked."""
    labels = [Requirement(key, "=", (value,)) for key, value in selector.get("matchLabels", {}).items()]
    return labels + [
        Requirement(each["key"], _OPERATORS[each["operator"]], tuple(each.get("values", ())))
        for each in selector.get("matchExpressions", ())
    ]


def matches(requirements: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(requirement.holds(labels) for requirement in requirements)


def _requirement(text: str) -> Requirement:
    for form in _FORMS:
        if match := re.fullmatch(form, text):
            return Requirement(match["key"], match["operator"], tuple(match["values"].split(",")))
    raise ValueError(
        f"the selector cannot have {quoted(text)}; write KEY=VALUE, KEY!=VALUE, KEY in (A,B), "
        "KEY notin (A,B), KEY or !KEY, with commas between them"
    )
