"""Taking the steps of an installation or an uninstallation back when one fails."""

import contextlib
from collections.abc import Iterator

from agent.errors import SetupError


@contextlib.contextmanager
def or_else(undo: contextlib.ExitStack) -> Iterator[None]:
    """Unwinds the stack if the block fails or is interrupted. A step that fails stops no other."""
    try:
        yield
    except BaseException as error:
        try:
            undo.close()
        except (SetupError, OSError) as second:
            raise SetupError(f"{error}\nTaking the changes back has failed as well: {second}") from None
        if isinstance(error, SetupError | OSError):
            raise SetupError(f"{error}\nEverything is as it was. `journalctl -e` has the reason.") from None
        raise
