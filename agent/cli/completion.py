"""`bayplan completion`."""

from argparse import ArgumentParser, Namespace

from agent.cli import main, outline, shells


def declare(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=shells.SCRIPTS, help="the shell to print a script for")
    parser.epilog = "The Debian package installs these scripts. Elsewhere: source <(bayplan completion bash)"


def run(arguments: Namespace) -> None:
    print(shells.SCRIPTS[arguments.shell](outline.of(main.parser())), end="")
