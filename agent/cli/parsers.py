"""The `bayplan` command's parsers as a whole, for the completion scripts and the manual pages."""

import argparse
from collections.abc import Iterator

import shtab

SHELLS = ("bash", "zsh", "fish")

_PATHS = {"FILE": shtab.FILE, "MANIFEST": shtab.FILE, "FOLDER": shtab.DIRECTORY}  # by placeholder


def walk(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """The parser, and those of all its commands. argparse has no public way to list a parser's arguments."""
    yield parser
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from walk(command)


def completion_script(root: argparse.ArgumentParser, shell: str) -> str:
    """It is static, so that pressing Tab starts no Python. Afterwards the parser is unfit for parsing."""
    for action in [action for parser in walk(root) for action in parser._actions]:
        placeholder = str(action.metavar)
        if placeholder in _PATHS:
            action.complete = _PATHS[placeholder]  # type: ignore[attr-defined]
        elif "|" in placeholder:
            action.choices = placeholder.split("|")
    # shtab's script for zsh expects `eval` or autoloading. This lets `source` work too.
    return shtab.complete(root, shell).replace("context[-1] == eval ", "context[-1] == (eval|file) ")
