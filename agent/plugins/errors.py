"""The ways in which a plugin can fail."""

_LONGEST = 300


class Fault(Exception):
    """The message follows the plugin's name: "plugin x has not answered"."""


class Failed(Fault):
    """It has answered a call with an error, but the next call may work."""


class Late(Fault):
    """It has used up its time, in silence or in failures that were worth another try."""


def shortened(text: str) -> str:
    """A plugin's own words, made short and printable enough to stand in a message."""
    line = "".join(char if char.isprintable() else " " for char in text[: _LONGEST + 1]).strip()
    return line if len(text) <= _LONGEST else f"{line[: _LONGEST - 3]}..."
