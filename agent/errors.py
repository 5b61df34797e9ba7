"""The errors that a user can fix, and help for their messages. Each says what happened and what to do."""


class Refusal(Exception):
    """A container cannot have what it asks for. The message is the sentence that the pod's owner sees."""


class NoRoom(Refusal):
    """Only other pods are in its way, so another node may take it."""


class NotPermitted(Refusal):
    """A permission is missing: `entry` is not in the configuration's list at `key`, or is above its limit."""

    def __init__(self, message: str, key: tuple[str, ...], entry: str | int) -> None:
        super().__init__(message)
        self.key, self.entry = key, entry


class SetupError(Exception):
    """The configuration or the machine keeps bayplan from working. The message is for the operator."""


def quoted(text: object) -> str:
    """Untrusted text, made short and printable enough to stand in a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
