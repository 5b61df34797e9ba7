"""The failures that are somebody's to fix. Each message says what happened and what to do."""


class Refusal(Exception):
    """A container cannot have what it asks for. The message is the sentence that the pod's owner sees."""


class NoRoom(Refusal):
    """Only other pods are in its way, so another node may take it."""


class SetupError(Exception):
    """The configuration or the machine keeps bayplan from working. The message is for the operator."""


def quoted(text: object) -> str:
    """Untrusted text, made short and printable enough to stand in a message."""
    shown = repr(text)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


class NotPermitted(Refusal):
    """`entry` is missing from the list at `key`, or is an amount above the ceiling there."""

    def __init__(self, message: str, key: tuple[str, ...], entry: str | int) -> None:
        super().__init__(message)
        self.key, self.entry = key, entry
