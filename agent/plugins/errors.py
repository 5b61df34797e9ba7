"""How a plugin fails."""

_LONGEST = 300


class Fault(Exception):
    """The message goes on from the plugin's name: "plugin x has not answered"."""


class Failed(Fault):
    """It has answered a call with an error, so it may well manage the next."""


class Late(Fault):
    """It has used up its time, in silence or in failures that were worth another try."""


def said(text: str) -> str:
    """A plugin's own words, made short and printable enough to stand in a message."""
    line = "".join(char if char.isprintable() else " " for char in text[: _LONGEST + 1]).strip()
    return line if len(text) <= _LONGEST else f"{line[: _LONGEST - 3]}..."
