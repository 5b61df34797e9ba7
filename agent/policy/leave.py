"""The refusal that one more entry in the configuration would lift."""

from agent.errors import Refusal


class Denied(Refusal):
    """`entry` is missing from the list at `key`, or is an amount above the ceiling there."""

    def __init__(self, message: str, key: tuple[str, ...], entry: str | int) -> None:
        super().__init__(message)
        self.key, self.entry = key, entry
