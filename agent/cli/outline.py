"""What a parser accepts, as plain data for the manual pages and the completion scripts.

argparse has no public way to ask. Only this module uses its private attributes.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

# The placeholders that stand for paths.
_FILES = ("FILE", "MANIFEST", "PATH")
_FOLDERS = ("FOLDER", "DIR")


class Argument(NamedTuple):
    flags: tuple[str, ...]  # none for a positional one
    value: str  # its placeholder; empty for a switch
    help: str
    choices: tuple[str, ...]
    many: bool  # it takes any number of values

    @property
    def is_file(self) -> bool:
        return self.value in _FILES

    @property
    def is_folder(self) -> bool:
        return self.value in _FOLDERS


class Command(NamedTuple):
    words: tuple[str, ...]  # such as bayplan, config, check
    summary: str
    description: str
    usage: str  # what follows the words
    options: tuple[Argument, ...]
    positionals: tuple[Argument, ...]
    commands: "tuple[Command, ...]"

    @property
    def name(self) -> str:
        return " ".join(self.words)

    def walk(self) -> "Iterator[Command]":
        yield self
        for command in self.commands:
            yield from command.walk()


def of(parser: argparse.ArgumentParser, words: tuple[str, ...] = (), summary: str = "") -> Command:
    words = words or (parser.prog,)
    arguments, commands = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            summaries = {each.dest: each.help or "" for each in action._choices_actions}
            commands += [
                of(inner, (*words, name), summaries.get(name, ""))
                for name, inner in action.choices.items()
                if summaries.get(name) != argparse.SUPPRESS
            ]
        elif action.help != argparse.SUPPRESS:
            arguments.append(_argument(action))
    return Command(
        words=words,
        summary=summary or parser.description or "",
        description="\n\n".join(filter(None, (parser.description or summary, parser.epilog))),
        usage=_usage(parser),
        options=tuple(each for each in arguments if each.flags),
        positionals=tuple(each for each in arguments if not each.flags),
        commands=tuple(commands),
    )


def _usage(parser: argparse.ArgumentParser) -> str:
    formatter = argparse.HelpFormatter("-", width=1 << 16)
    if set_color := getattr(formatter, "_set_color", None):  # since Python 3.14
        set_color(False)
    formatter.add_usage(None, parser._actions, parser._mutually_exclusive_groups, prefix="")
    return formatter.format_help().removeprefix("-").strip()


def _argument(action: argparse.Action) -> Argument:
    choices = tuple(map(str, action.choices or ()))
    metavar = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar
    value = ""
    if action.nargs != 0:
        value = metavar or "|".join(choices) or action.dest.upper()
    if not choices and "|" in value:  # a placeholder such as nri|hooks
        choices = tuple(value.split("|"))
    return Argument(
        flags=tuple(action.option_strings),
        value=value,
        help=(action.help or "") % vars(action),
        choices=choices,
        many=action.nargs in ("*", "+"),
    )
