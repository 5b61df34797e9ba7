"""`bayplan completion`."""

from argparse import ArgumentParser, Namespace

from agent.cli import main, parsers


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=parsers.SHELLS, help="the shell to print a script for")
    parser.epilog = "The Debian package installs these scripts. Elsewhere: source <(bayplan completion bash)"


def run(arguments: Namespace) -> None:
    print(parsers.completion_script(main.parser(), arguments.shell), end="")
