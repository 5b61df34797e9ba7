"""Manual pages, in the man macros."""

from collections.abc import Iterable, Iterator

from agent.cli.outline import Argument, Command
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
_ESCAPES = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", '"': r"\(dq", "~": r"\(ti", "^": r"\(ha"}


def by_name(root: Command) -> dict[str, str]:
    return {_name(command): "\n".join(_page(root, command)) + "\n" for command in root.walk()}


def _page(root: Command, command: Command) -> Iterator[str]:
    # Without a date, so that every build gives the same bytes.
    yield f'.TH {_text(_name(command).upper())} 1 "" bayplan "bayplan manual"'
    yield from (".nh", ".ad l")  # a flag or path that is hyphenated cannot be copied
    summary = command.summary.rstrip(".") if command is not root else _uncapitalized(command.summary)
    yield from (".SH NAME", rf"{_text(_name(command))} \- {_text(summary)}")
    yield from (".SH SYNOPSIS", f"{_bold(command.name)} {_text(command.usage)}", ".SH DESCRIPTION")
    yield "\n.PP\n".join(_text(_sentence(paragraph)) for paragraph in command.description.split("\n\n"))
    yield from _list("COMMANDS", ((_bold(each.words[-1]), each.summary) for each in command.commands))
    yield from _list("ARGUMENTS", map(_entry, command.positionals))
    yield from _list("OPTIONS", map(_entry, command.options))
    yield from _list("EXIT STATUS", _STATUSES)
    if command is root:
        yield from _list("ENVIRONMENT", ((_bold(name), text) for name, text in _ENVIRONMENT))
        yield from _list("FILES", ((_italic(path), text) for path, text in _FILES))
    related = [each for each in (root, *command.commands) if each is not command]
    yield from (".SH SEE ALSO", ",\n".join(f"{_bold(_name(each))}(1)" for each in related))


def _list(title: str, entries: Iterable[tuple[str, str]]) -> Iterator[str]:
    """A section, unless there are no entries."""
    for number, (term, meaning) in enumerate(entries):
        if number == 0:
            yield f".SH {title}"
        yield from (".TP", term, _text(meaning) or r"\&")


def _entry(argument: Argument) -> tuple[str, str]:
    flags = ", ".join(map(_bold, argument.flags))
    value = _italic(argument.value) if argument.value else ""
    return f"{flags} {value}".strip(), argument.help


def _name(command: Command) -> str:
    return "-".join(command.words)


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip().removesuffix(".") + "."


def _uncapitalized(text: str) -> str:
    return text[:1].lower() + text[1:].removesuffix(".")


def _bold(text: str) -> str:
    return rf"\fB{_text(text)}\fR"


def _italic(text: str) -> str:
    return rf"\fI{_text(text)}\fR"


def _text(text: str) -> str:
    """Escapes for roff, where a line that starts with a dot would be a command."""
    escaped = "".join(
        _ESCAPES.get(char, char) if char.isascii() else rf"\[u{ord(char):04X}]"
        for char in " ".join(text.split())
    )
    return rf"\&{escaped}" if escaped.startswith(".") else escaped
