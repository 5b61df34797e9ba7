"""The pages and the completions, read by the real groff and shells where those are installed."""

import argparse
import shutil
import subprocess
import sys

import pytest

from agent.cli import parsers
from agent.cli.main import COMMANDS
from agent.manual import pages

AWKWARD = 'it\'s [not] 100%% `safe`: a\\b, "$HOME"'

# zsh completes only at a terminal. This one types the line and Tab, and prints what is offered.
ZSH = r"""
zmodload zsh/zpty
zpty inner zsh -f -i
zpty -w inner "autoload compinit; compinit -u -D; source $1"
zpty -w inner 'compadd() { local -a m; (( ${@[(I)-[ODA]]} )) || builtin compadd -O m "$@"; \
  print -l -- "" "<"$^m">"; builtin compadd "$@"; }'
zpty -w inner 'finish() { print; print END$((1+1)); }; comppostfuncs=(finish)'
zpty -w -n inner "$2"$'\t'
zpty -r inner said '*END2*'
zpty -d inner
print -r -- "$said" | tr -d '\r' | sed -n 's/^<\(.*\)>$/\1/p'
"""
BASH = """
source "$1"; read -ra COMP_WORDS <<< "$2"; [[ $2 == *' ' ]] && COMP_WORDS+=('')
COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _shtab_bayplan; printf '%s\\n' "${COMPREPLY[@]}"
"""
DRIVERS = {
    "bash": ["bash", "-c", BASH, "-"],
    "zsh": ["zsh", "-f", "-c", ZSH, "-"],
    "fish": ["fish", "-N", "-c", "source $argv[1]; complete -C $argv[2] | cut -f1"],
}


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def example():
    root = argparse.ArgumentParser(prog="bayplan", description="Does things.")
    commands = root.add_subparsers()
    switch = commands.add_parser("bypass", help=AWKWARD)
    switch.add_argument("state", choices=["on", "off"], help=".starts with a dot")
    switch.add_argument("--door", metavar="nri|hooks", help=AWKWARD)
    switch.add_argument("--secret", help=argparse.SUPPRESS)
    config = commands.add_parser("config", help="about it")
    config.add_argument("--config", metavar="FILE")
    check = config.add_subparsers().add_parser("check", help="check it")
    check.add_argument("--json", action="store_true")
    return root


@pytest.mark.parametrize("shell", DRIVERS)
def test_a_shell_completes_commands_options_choices_and_files(shell, example, tmp_path):
    needs(shell)
    (tmp_path / "script").write_text(parsers.completion_script(example, shell))
    for line, offered in {
        "bayplan ": {"bypass", "config"},
        "bayplan bypass o": {"on", "off"},
        "bayplan bypass --": {"--door", "--help"},
        "bayplan bypass --door ": {"nri", "hooks"},
        "bayplan config --config scr": {"script"},
        "bayplan config --config check c": {"check"},
        "bayplan config check --j": {"--json"},
    }.items():
        assert set(run(*DRIVERS[shell], "./script", line, cwd=tmp_path).split()) == offered, line


def test_a_page_shows_awkward_text_as_it_is(example):
    needs("groff")
    texts = pages.by_name(example)
    assert set(texts) == {"bayplan", "bayplan-bypass", "bayplan-config", "bayplan-config-check"}
    shown = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", input=texts["bayplan-bypass"])
    assert AWKWARD.replace("%%", "%") in shown.partition("OPTIONS")[2]
    assert ".starts with a dot" in shown
    assert "bayplan bypass [-h] [--door nri|hooks] {on,off}" in shown
    assert "secret" not in shown


def test_every_command_gets_a_page_and_the_package_the_same_scripts_as_a_wheel(tmp_path):
    run(sys.executable, "-m", "agent.manual", tmp_path)
    script = run(sys.executable, "-m", "agent", "completion", "zsh")
    assert script == (tmp_path / "zsh/vendor-completions/_bayplan").read_text()
    assert (tmp_path / "fish/vendor_completions.d/bayplan.fish").exists()
    offered = run(*DRIVERS["bash"], tmp_path / "bash-completion/completions/bayplan", "bayplan ")
    assert offered.split() == list(COMMANDS)
    needs("groff")
    files = [tmp_path / f"man/man1/bayplan{name}.1" for name in ("", *(f"-{each}" for each in COMMANDS))]
    shown = run("groff", "-man", "-ww", "-Tascii", "-P-cbou", *files)
    assert "default: /etc/bayplan/config.toml" in shown
