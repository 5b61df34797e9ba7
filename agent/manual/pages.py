"""A manual page for each command."""

import argparse
import re
from collections.abc import Iterable

from argparse_manpage.manpage import Manpage

from agent.cli import parsers
from agent.config_files import DEFAULT
from agent.policy.config import Paths

_STATUSES = (
    ("0", "Success."),
    ("1", "A failure, which is explained on standard error."),
    ("2", "Wrong usage."),
    ("3", "The command ran, and found something wrong."),
)
_FILES = (
    (DEFAULT, "The configuration. The files in conf.d beside it override it, key by key."),
    (Paths().state_dir, "What outlives a reboot: the checkpoint and the history."),
    (Paths().run_dir, "The sockets, and the records of changes to the host."),
)
_ENVIRONMENT = (("NO_COLOR", "Turns colour off."), ("COLUMNS", "The width to draw in."))


def by_name(root: argparse.ArgumentParser) -> dict[str, str]:
    return {_name(parser): _page(root, parser) for parser in parsers.walk(root)}


def _page(root: argparse.ArgumentParser, parser: argparse.ArgumentParser) -> str:
    page = Manpage(parser)
    page.prog, page.source, page.manual = _name(parser), root.prog, "bayplan manual"
    page.description = (parser.description or "").partition("\n")[0]
    page.date = ""  # so that every build gives the same bytes
    page.add_section("exit status", "=", _list(_STATUSES))
    if parser is root:
        page.add_section("environment", "=", _list(_ENVIRONMENT))
        page.add_section("files", "=", _list(_FILES))
    related = [each for each in dict.fromkeys([root, *parsers.walk(parser)]) if each is not parser]
    page.add_section("see also", "=", ",\n".join(f"{_name(each)}(1)" for each in related))
    # To roff, a help text that starts with a dot would be a macro.
    # No macro in a page starts with three small letters.
    return re.sub(r"(?m)^(?=\.[a-z]{3})", r"\\&", str(page))


def _name(parser: argparse.ArgumentParser) -> str:
    return parser.prog.replace(" ", "-")


def _list(entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f".TP\n.B {term}\n{meaning}" for term, meaning in entries)
